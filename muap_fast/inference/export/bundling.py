"""Builds an export's predict.py and serve.py, each as one file, from the code of `muap predict` and `muap serve`."""

import re
from importlib.resources import files
from textwrap import indent

_PREDICT_MODULE = "muap_fast.inference.export.predict"
_SERVE_MODULE = "muap_fast.inference.export.serve"
_PACKAGE_IMPORT = re.compile(
    r"^(?P<indent> *)from (?P<module>muap_fast[\w.]*) import (?P<names>[\w, ]+)$", re.MULTILINE
)


def _read_source(module: str) -> str:
    """Does not import `module`, because exporting needs none of the server's packages."""
    package, _, name = module.rpartition(".")
    return (files(package) / f"{name}.py").read_text(encoding="utf-8")


def _inline_module(statement: re.Match[str]) -> str:
    """Returns code that replaces the import `statement`.

    The module's source becomes the body of a function, so that its names cannot collide with another module's.
    """
    module = statement["module"]
    names = statement["names"]
    if module == _PREDICT_MODULE:  # It is a sibling of serve.py.
        return f"{statement['indent']}from predict import {names}"
    function_name = f"_import_{module.rpartition('.')[2]}"
    body = indent(f"{_bundle_module(module)}\nreturn {names}\n", "    ")
    return indent(f"\ndef {function_name}():\n{body}\n\n{names} = {function_name}()\n", statement["indent"])


def _bundle_module(module: str) -> str:
    """Returns the source of `module`, with each import from muap_fast replaced by the imported module's source.

    Each import makes its own copy, so two modules must not share a class through a third.
    """
    return _PACKAGE_IMPORT.sub(_inline_module, _read_source(module))


def build_script() -> str:
    """Returns the source of predict.py."""
    return _bundle_module(_PREDICT_MODULE)


def build_server_script() -> str:
    """Returns the source of serve.py."""
    return _bundle_module(_SERVE_MODULE)
