"""Reads the manual's pages and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.conftest import ROOT

DOCS_DIRECTORY = ROOT / "docs"
MANUAL_PAGES = [ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
PRODUCTION_GUIDE = DOCS_DIRECTORY / "guides" / "production.md"
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    source: str


def get_page_id(page: Path) -> str:
    return str(page.relative_to(ROOT))


def read_prose(page: Path) -> str:
    """Returns the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def read_code_blocks(page: Path) -> list[CodeBlock]:
    return [CodeBlock(*match) for match in CODE_BLOCK.findall(page.read_text(encoding="utf-8"))]


def read_python_example(page_name: str, substring: str) -> str:
    """Returns the only Python block of docs/`page_name` that contains `substring`."""
    blocks = read_code_blocks(DOCS_DIRECTORY / page_name)
    (source,) = (block.source for block in blocks if block.language == "python" and substring in block.source)
    return source


def read_table(page_name: str, first_header: str) -> list[dict[str, str]]:
    """Returns the rows, keyed by header, of the table in docs/`page_name` whose first header is `first_header`."""
    text = read_prose(DOCS_DIRECTORY / page_name)
    table = text[text.index(f"\n| {first_header} |") + 1 :].partition("\n\n")[0]
    headers, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(headers, row, strict=True)) for row in rows]
