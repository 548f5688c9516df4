"""Parses a text value: null markers and serialized lists.

Imports only the standard library, because an export ships a copy of this file.
"""

import ast
import json
import re
from collections.abc import Iterable

# What R, pandas, SQL dumps and JavaScript write for a missing value. `Na`, `Nan` and `none` are words.
_NULL_LITERALS = r"NA|None|NONE|nan|NaN|NAN|NaT|<NA>|\\N|undefined|(?i:null|\(null\)|<null>|<nil>|n/a|n\.a\.)"
_EMPTY_CONTAINERS = r"\[\s*\]|\{\s*\}|\(\s*\)|\"\"|''|character\(0\)"
# Listed by name, since a pattern such as #[A-Z]+! would also match hashtags.
_SPREADSHEET_ERRORS = (
    r"#(?:N/A|NA|NV|N/D|N/B|GETTING_DATA)|Err:\d{3}|#[¡¿]?(?:DIV/0|NAME|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED"
    r"|CONNECT|BUSY|UNKNOWN|ERROR|WERT|BEZUG|ZAHL|VALEUR|NOM|NOMBRE|VALOR|VALORE)[!?]"
)
_NULL_MARKER = re.compile(f"{_NULL_LITERALS}|{_EMPTY_CONTAINERS}|{_SPREADSHEET_ERRORS}")
_MAX_MARKER_LENGTH = 16
# One item of a list as JSON, Python or NumPy prints it. NumPy omits the commas.
_LIST_ITEM = re.compile(r"""\s*(?:('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")|None|null|nan|NaN)(?:\s*,\s*|\s+|$)""")
_PYTHON_ESCAPES = re.compile(r"""(?:[^\\]|\\[\\'"abfnrtvxuU])*+""")


def is_null_marker(text: str) -> bool:
    return len(text) <= _MAX_MARKER_LENGTH and _NULL_MARKER.fullmatch(text) is not None


def _decode_string_literal(literal: str) -> str:
    """Raises ValueError or SyntaxError if `literal` is neither a JSON nor a Python string."""
    if "\\" not in literal:
        return literal[1:-1]
    try:
        decoded = json.loads(literal)
    except ValueError:
        if not _PYTHON_ESCAPES.fullmatch(literal):  # literal_eval would warn about the invalid escape sequence
            raise
        decoded = ast.literal_eval(literal)
    return str(decoded).encode(errors="replace").decode()  # an escape may be an unpaired surrogate


def parse_string_list(text: str) -> list[str] | None:
    """Returns the strings of a serialized list such as ['a', 'b'], or None if `text` is not one."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    body = text[1:-1].strip()
    items = []
    offset = 0
    while match := _LIST_ITEM.match(body, offset):
        if match[1]:
            try:
                items.append(_decode_string_literal(match[1]))
            except (ValueError, SyntaxError):
                return None
        offset = match.end()
    return items if offset == len(body) else None


def join_text_parts(parts: Iterable[str]) -> str | None:
    """Joins paragraphs or words with spaces. Returns None if all of `parts` are empty or null markers."""
    stripped = [part for part in map(str.strip, parts) if part]
    return None if all(map(is_null_marker, stripped)) else " ".join(stripped)


def parse_text(text: str) -> str | None:
    """Returns the text that the model receives for the cell `text`, or None if the text is missing."""
    text = text.strip()
    if not text or is_null_marker(text):
        return None
    if text[0] == "[" and (parts := parse_string_list(text)) is not None:
        return join_text_parts(parts)
    return text
