"""Escapes users' text, so that spreadsheets and Markdown renderers show it literally."""

import re
import unicodedata

NUMBER_PATTERN = re.compile(r"[+-]?(?P<digits>\d+(?:\.\d*)?|\.\d+)(?:[eE](?P<exponent>[+-]?\d+))?")

# Spreadsheets in some locales split a CSV line at semicolons or tabs, so a cell can also start inside a value.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_OPERATORS = "=+\\-@\uff1d\uff0b\uff0d\uff20"  # with their full-width forms, which Excel accepts in East Asian locales
_SPACES = r"[^\S\t\r\n]*+"
_LEADING_OPERATOR = re.compile(rf"{_CELL_START}(?={_SPACES}[{_OPERATORS}])")
_ESCAPE = re.compile(rf"{_CELL_START}'++(?=[\s']*+[{_OPERATORS}]|[\t\r])")
_EQUALS_FORMULA = re.compile(rf"{_CELL_START}{_SPACES}=.", re.DOTALL)
# A function call, a DDE command, or a reference to another sheet or workbook.
_CALL_OR_LINK = re.compile(r"""\w\s*+\(|\|\s*+['"]|!\s*+[\w$'"]|\[""")
_ARITHMETIC = re.compile(r"\s*+[+-][\s(]*+[\d.]++(?:[\s)%]*+[-+*/^][-+\s(]*+[\d.]++)++[\s)%]*+")


def is_formula(value: str) -> bool:
    """Returns whether a spreadsheet that opens `value` in a CSV file could compute, call or fetch something.

    A sign or `@` before a number or a bare name, as in `-5`, `-dQw4` and `@anna`, can do none of those.
    """
    value = unicodedata.normalize("NFKC", value)
    operator = _LEADING_OPERATOR.search(value)
    if operator is None:
        return False
    return bool(
        _EQUALS_FORMULA.search(value) or _CALL_OR_LINK.search(value, operator.end()) or _ARITHMETIC.fullmatch(value)
    )


def escape_formula(value: str) -> str:
    """Puts an apostrophe before each leading operator if `value` is a formula. Any other value is unchanged."""
    return _LEADING_OPERATOR.sub("'", value) if is_formula(value) else value


def strip_escapes(cell: str) -> str:
    """Removes apostrophes before leading operators in `cell`, so that a value and its escaped forms compare equal."""
    return _ESCAPE.sub("", cell)


def escape_markdown(value: str) -> str:
    """Returns `value` on one line, with Markdown's syntax escaped. Escaping brackets makes parentheses inert."""
    return re.sub(r"[\\`*_{}\[\]<>#!|&~$@]|:(?=\S)", r"\\\g<0>", " ".join(value.split()))
