"""Turns what users type, or what JSON holds, into the values that a setting's type asks for."""

import ast
import contextlib
import typing
from typing import Any

import msgspec

from ascjax.components import Setting
from ascjax.errors import UserError, listing

_LITERALS = {"true": "True", "false": "False", "none": "None", "null": "None"}


def converted(name: str, value: Any, setting: Setting, is_typed: bool) -> Any:
    """Text that `is_typed` by a user may also stand for None, a tuple or a number such as .5."""
    if value is setting.default or repr(_hashable(value)) == repr(setting.default):
        return setting.default  # A run that began with a default must load, whatever its type says.
    if setting.type is Any and is_typed and isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            return _hashable(ast.literal_eval(_LITERALS.get(value.lower(), value)))
    readings = _readings(value) if is_typed and isinstance(value, str) else [value]
    problems = []
    for reading in readings:
        try:
            return _hashable(msgspec.convert(reading, setting.type, strict=False))
        except msgspec.ValidationError as error:
            problems.append(str(error))
        except TypeError as error:
            raise UserError(f"config.{name} has a type that is no setting's: {error}.") from None
    problem = problems[-1 if isinstance(setting.default, tuple) else readings.index(value)]
    choices = f" Choose from: {listing(found)}." if (found := choices_of(setting.type)) else ""
    raise UserError(f"Bad value for config.{name}: {problem.replace('$', name)}.{choices}")


def choices_of(hint: Any) -> list[Any]:
    """The values of any `Literal` within a type."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [value for inner in typing.get_args(hint) for value in choices_of(inner)]


def _readings(text: str) -> list[Any]:
    """What the text may mean, the likeliest first."""
    items = (item.strip(" '\"") for item in text.strip("()[]").split(","))
    readings = [text, _with_zero(text), tuple(_with_zero(item) for item in items if item)]
    return [None, *readings] if text.lower() in ("none", "null") else readings


def _with_zero(text: str) -> str:
    return "0" + text if text[:1] == "." and text[1:2].isdigit() else text


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
