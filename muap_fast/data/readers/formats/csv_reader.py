"""A private instance of the `csv` module's reader, because `csv.field_size_limit` applies to the whole process."""

from importlib.util import find_spec, module_from_spec
from typing import Any

MAX_FIELD_LENGTH = 2**24  # characters

_spec: Any = find_spec("_csv")
_module = module_from_spec(_spec)  # Each instance of the C module has a separate limit and a separate Error class.
_spec.loader.exec_module(_module)
_module.field_size_limit(MAX_FIELD_LENGTH)

reader = _module.reader
Error = _module.Error
