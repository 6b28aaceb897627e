import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.cli.conftest import ckpd  # noqa: F401


@pytest.fixture
def waits():
    """A context that lists the host's synchronisations in it, as PyTorch reports them."""

    @contextmanager
    def watch():
        found = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode(1)
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode(0)
        found += [str(w.message) for w in caught if "called a synchronizing" in str(w.message)]

    return watch
