from unittest.mock import Mock

import pytest
import torch

from bench import pages
from bench.harness import Peer, race


@pytest.mark.parametrize("page", pages.pages(), ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert pages.refreshed(text) == text, "run `make docs`"


@pytest.mark.parametrize("error", [0.2, float("nan")])
def test_a_wrong_result_is_never_timed(error):
    benchmark, peer = Mock(), Mock()
    with pytest.raises(AssertionError, match="nothing was timed"):
        race(
            benchmark,
            torch.device("cpu"),
            1,
            "case",
            ours=list,
            error=lambda _: error,
            tolerance=0.1,
            peers={"peer": Peer(peer)},
        )
    assert not benchmark.mock_calls and not peer.called
