import pytest

from bench import pages


@pytest.mark.parametrize("page", pages.pages(), ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert pages.refreshed(text) == text, "run `make docs`"
