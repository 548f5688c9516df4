"""Runs the manual's examples. test_production_guide.py runs those of its page."""

import pytest

from tests.support import docs
from tests.support.example_runner import ExampleRunner

# The examples of guides/reports.md read the sweep that those of guides/sweeps.md write.
SWEEP_PAGES = [docs.DOCS_DIRECTORY / "guides" / name for name in ("sweeps.md", "reports.md")]


def has_examples(page):
    return any(block.language in ("python", "sh") for block in docs.read_code_blocks(page))


PAGE_SEQUENCES = [
    SWEEP_PAGES,
    *([page] for page in docs.MANUAL_PAGES if has_examples(page) and page not in (*SWEEP_PAGES, docs.PRODUCTION_GUIDE)),
]


@pytest.mark.usefixtures("workspace", "isolated_registries")
@pytest.mark.parametrize("pages", PAGE_SEQUENCES, ids=lambda pages: docs.get_page_id(pages[0]))
def test_examples_run(pages, monkeypatch):
    with ExampleRunner(monkeypatch) as runner:
        for page in pages:
            runner.run_page(page)
