"""The links, flags, source paths and error classes that the manual names must exist."""

import pkgutil
import re

import pytest

from bench import accuracy, gpu_report
from muap_fast import errors
from muap_fast.cli.main import COMMAND_MODULES, main
from tests.conftest import ROOT
from tests.support import docs
from tests.support.metrics_reference import format_metrics_reference

CHANGELOG = ROOT / "CHANGELOG.md"
# Of bench.fp8_cosine, `pytest bench`, `deepspeed` and an export's predict.py.
OTHER_FLAGS = {"--batches", "--shapes", "--module", "--column"}
SOURCE_ROOTS = [ROOT, ROOT / "muap_fast", ROOT / "kernels" / "muap_kernels"]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", docs.read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", docs.read_prose(page))


def list_code_spans(page):
    return re.findall(r"`([^`]+)`", docs.read_prose(page))


@pytest.mark.parametrize("page", [*docs.MANUAL_PAGES, CHANGELOG], ids=docs.get_page_id)
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in list_relative_links(page):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_index_links_to_every_page():
    index = docs.DOCS_DIRECTORY / "README.md"
    linked_pages = {docs.DOCS_DIRECTORY / path for path, _ in list_relative_links(index)}
    assert linked_pages == set(docs.DOCS_DIRECTORY.rglob("*.md")) - {index}


def test_documented_flags_exist(capsys):
    for command in ([], *([name] for name in COMMAND_MODULES)):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
    for benchmark in (accuracy, gpu_report):
        with pytest.raises(SystemExit):
            benchmark.main(["--help"])
    flag_pattern = r"--[a-z][\w-]*\w(?![\w…-])"
    known_flags = set(re.findall(flag_pattern, capsys.readouterr().out)) | OTHER_FLAGS
    unknown_flags = {
        (docs.get_page_id(page), flag)
        for page in docs.MANUAL_PAGES
        for span in list_code_spans(page)
        if "pip " not in span
        for flag in re.findall(flag_pattern, span)
        if flag not in known_flags
    }
    assert unknown_flags == set()


@pytest.mark.parametrize("page", docs.MANUAL_PAGES, ids=docs.get_page_id)
def test_documented_source_files_exist(page):
    paths = [span for span in list_code_spans(page) if re.fullmatch(r"(\w+/)+\w+\.(py|cu)", span)]
    assert [path for path in paths if not any((root / path).exists() for root in SOURCE_ROOTS)] == []


def test_engine_page_names_existing_definitions():
    prose = docs.read_prose(docs.DOCS_DIRECTORY / "engine.md")
    references = re.findall(r"`([\w.]+)` in `([\w/]+)\.py`", prose)
    assert references
    for name, path in references:
        assert pkgutil.resolve_name(f"muap_fast.{path.replace('/', '.')}:{name}")


def test_api_reference_lists_every_error_class():
    documented_names = {row["Class"].strip("`") for row in docs.read_table("reference/python-api.md", "Class")}
    subclasses = errors.MuapError.__subclasses__()
    assert documented_names == {subclass.__name__ for subclass in subclasses if subclass.__module__ == errors.__name__}


def test_metrics_reference_is_current():
    page = docs.DOCS_DIRECTORY / "reference" / "metrics.md"
    assert page.read_text(encoding="utf-8") == format_metrics_reference(), "run the command at the top of the page"


def test_changelog_starts_with_the_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    _, version = capsys.readouterr().out.split()
    assert re.findall(r"^## (.*)", docs.read_prose(CHANGELOG), re.MULTILINE)[0] == version
