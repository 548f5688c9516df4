"""Rewrites the flags in an error message as Python keywords, at the boundary of the public API.

All code words its messages with flags, such as `--missing both`. A Python caller reads `missing='both'`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pydantic.fields import FieldInfo

from muap_fast.config.audit import AuditOptions
from muap_fast.config.base import get_value_type
from muap_fast.config.inference import DecisionOptions, EvaluateOptions
from muap_fast.config.model import METHOD_OPTIONS
from muap_fast.config.training import TrainOptions
from muap_fast.errors import MuapError, Stopped

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_COMMAND = r"`[^`\n]*`|\bmuap (?:train|audit|evaluate|predict|embed|export|sweep|report|cache|doctor)\b.*"
# Matches a flag, or a span that must stay as it is: quoted text, which comes from the user's data, or a command.
_FLAG_OR_VERBATIM = re.compile(
    rf"(?<!\w)(?:{_QUOTED})(?!\w)|{_COMMAND}|(?<![\w/.-])--(?P<flag>[a-z][a-z\d_]*(?:-[a-z\d]+)*)"
)
_END_OF_VALUE = r"(?=[.,;:)]*(?:\s|$))"
_NUMBER = re.compile(rf"[ =](?P<value>-?\d+(?:\.\d+)?(?:e[+-]?\d+)?){_END_OF_VALUE}")
_BOOLEAN = re.compile(r" (?P<value>True|False)\b")
_QUOTED_TEXT = re.compile(rf"[ =](?P<value>{_QUOTED}){_END_OF_VALUE}")
# Text after "=", a placeholder such as NAME, or a path that ends the line. Other words may belong to the sentence.
_UNQUOTED_TEXT = re.compile(rf"(?m)(?:=| (?=[A-Z]{{3}}|\S*/\S*$))(?P<value>\S+?){_END_OF_VALUE}")

_is_command_line = ContextVar("is_command_line", default=False)


def _list_choices(name: str, fields: list[FieldInfo]) -> list[str]:
    if name == "method":
        return list(METHOD_OPTIONS)
    return [choice for field in fields for choice in get_value_type(field)[1]]


def _format_keyword(name: str, fields: list[FieldInfo], remainder: str) -> tuple[str, str]:
    """Returns the setting `name` as a keyword, with its value if `remainder` starts with one, and the text after it."""
    value_type, _ = get_value_type(fields[0])
    if choices := _list_choices(name, fields):
        choice = rf"\b(?:{'|'.join(map(re.escape, choices))})\b"
        if match := re.match(rf" ({choice}(?:(?:, {choice})* or {choice})?){_END_OF_VALUE}", remainder):
            quoted_choices = re.sub(choice, r"'\g<0>'", match[1])
            return f"{name}={quoted_choices}", remainder[match.end() :]
        return name, remainder

    literal_pattern = {bool: _BOOLEAN, str: _QUOTED_TEXT}.get(value_type, _NUMBER)
    if match := literal_pattern.match(remainder):
        return f"{name}={match['value']}", remainder[match.end() :]
    if value_type is str and (match := _UNQUOTED_TEXT.match(remainder)):
        return f"{name}={match['value']!r}", remainder[match.end() :]
    is_sentence_about_value = re.match(r" (?:is|must) ", remainder)
    if value_type is bool and not is_sentence_about_value:
        return f"{name}=True", remainder
    return name, remainder


def convert_flags_to_keywords(message: str) -> str:
    """Converts the flags of known settings. Other flags, quoted text and `muap` commands stay as they are."""
    # `TrainOptions.get_setting_owners` itself may raise, which would hide the error that is being converted.
    owners = (
        AuditOptions.get_setting_owners() | EvaluateOptions.get_setting_owners() | DecisionOptions.get_setting_owners()
    )
    for section in TrainOptions.get_sections().values():
        owners |= section.get_setting_owners()
    converted, remainder = "", message
    while match := _FLAG_OR_VERBATIM.search(remainder):
        converted += remainder[: match.start()]
        replacement, remainder = match[0], remainder[match.end() :]
        name = (match["flag"] or "").replace("-", "_")
        if name in owners:
            fields = [owner.model_fields[name] for owner in owners[name]]
            replacement, remainder = _format_keyword(name, fields, remainder)
        elif name.removeprefix("no_") in owners:
            replacement = f"{name.removeprefix('no_')}=False"
        if replacement != match[0] and remainder.startswith(" --"):
            replacement += ","  # Consecutive flags become a list of keywords.
        converted += replacement
    return converted + remainder


@contextmanager
def use_keywords_in_errors() -> Iterator[None]:
    """Converts the message of an error that leaves the block. Its class, attributes and traceback are kept."""
    try:
        yield
    except (MuapError, Stopped) as error:
        if not _is_command_line.get():
            error.args = tuple(
                convert_flags_to_keywords(argument) if isinstance(argument, str) else argument
                for argument in error.args
            )
        raise


@contextmanager
def keep_flags_in_errors() -> Iterator[None]:
    """Disables `use_keywords_in_errors`, for the commands, which call the public API."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)
