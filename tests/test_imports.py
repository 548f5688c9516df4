"""Imports run one way. They are read from the syntax tree, so those in functions and under TYPE_CHECKING count."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A layer may import those after it. The package's own __init__ is the public interface, which only the CLI may use.
LAYERS = [
    *("__main__", "cli", "__init__", "auditing", "report", "sweep", "training", "inference", "artifacts", "evaluation"),
    *("embedding", "engine", "model", "backbones", "batching", "cache", "data", "modalities"),
    *("runtime", "storage", "config", "errors", "muap_kernels"),
]
METHOD_MODULES = ("muap", "mpvr", "ma", "probe")


def read_sources():
    """By dotted name, in which a package is `package.__init__`."""
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path.read_text()
        for package in (ROOT / "muap_fast", ROOT / "kernels" / "muap_kernels")
        for path in package.rglob("*.py")
    }


def build_import_graph(sources):
    def list_imported_modules(node, package):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        base = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" if find_sources(f"{base}.{alias.name}") else base for alias in node.names]

    def find_sources(name):
        return {name, f"{name}.__init__"} & sources.keys()

    return {
        name: {
            source_name
            for node in ast.walk(ast.parse(source))
            for module in list_imported_modules(node, name.rpartition(".")[0])
            for source_name in find_sources(module)
        }
        for name, source in sources.items()
    }


def find_upward_imports(graph):
    def get_layer_index(module):
        return LAYERS.index(module.removeprefix("muap_fast.").partition(".")[0])

    return sorted(
        f"{name} imports {other}"
        for name in graph
        for other in graph[name]
        if get_layer_index(other) < get_layer_index(name)
    )


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.fixture(scope="module")
def graph():
    return build_import_graph(read_sources())


def test_no_layer_imports_one_above_it(graph):
    assert any("muap_fast.errors" in imported for imported in graph.values())
    assert find_upward_imports(graph) == []


def test_no_modules_import_each_other(graph):
    assert find_cycle(graph) == []


@pytest.mark.parametrize("importer", ["muap_fast.data.low", "muap_kernels.low"])
@pytest.mark.parametrize(
    "source",
    [
        "import muap_fast.model.high",
        "from muap_fast.model import high",
        "from muap_fast.model.high import name",
        "def late():\n    from muap_fast.model.high import name",
        "if TYPE_CHECKING:\n    from muap_fast.model.high import name",
    ],
)
def test_upward_import_is_detected(importer, source):
    graph = build_import_graph({importer: source, "muap_fast.model.high": "", "muap_fast.model.__init__": ""})
    assert find_upward_imports(graph) == [f"{importer} imports muap_fast.model.high"]


def test_cycle_within_a_layer_is_detected():
    sources = {"a": "from . import b", "b": "from .c import name", "c": "def late():\n    import muap_fast.data.a"}
    graph = build_import_graph({f"muap_fast.data.{name}": source for name, source in sources.items()})
    assert find_upward_imports(graph) == []
    assert set(find_cycle(graph)) == graph.keys()


def test_engine_names_no_method_or_backbone_family(graph):
    generic_modules = [name for name in graph if name.split(".")[1:2] in (["engine"], ["batching"])]
    specific_prefixes = (
        "muap_fast.backbones.families",
        *(f"muap_fast.model.methods.{name}" for name in METHOD_MODULES),
    )
    assert generic_modules
    assert [other for name in generic_modules for other in graph[name] if other.startswith(specific_prefixes)] == []
