"""Errors that a user can fix, and the argument validation that raises them.

The command line prints these errors without a traceback.
"""

import operator
from collections.abc import Collection, Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Any, SupportsIndex

import pydantic


class UdcsitError(ValueError):
    """An error in the user's files or arguments. Its message names the cause and the fix."""


class DatasetNotFoundError(UdcsitError, FileNotFoundError):
    """The given path or repo has no dataset, or does not have the requested revision."""


def validate_choice(argument: str, value: object, choices: Collection[object]) -> None:
    """Raise UdcsitError unless `value` equals one of `choices`."""
    if value in choices:
        return
    choice_names = [str(choice) for choice in choices]
    message = f"{argument}={value!r} is not valid; choose from {', '.join(choice_names)}"
    if isinstance(value, str) and value.title() in choice_names and value.title() not in choices:
        message += ", without quotes"  # such as "true" for True
    raise UdcsitError(message)


def resolve_choice(argument: str, name: str, choices: Collection[str]) -> str:
    """Return the choice that `name` means, or raise UdcsitError.

    Unless a choice equals `name`, case and a plural "s" are ignored, and an underscore or a hyphen matches a space.
    """
    if isinstance(name, str) and name not in choices:
        choices_by_normalized_name = {_normalize_name(choice): choice for choice in choices}
        name = choices_by_normalized_name.get(_normalize_name(name), name)
    validate_choice(argument, name, choices)
    return name


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", " ").replace("-", " ").removesuffix("s")


def validate_type(argument: str, value: object, expected_type: type | UnionType, type_description: str) -> None:
    """Raise UdcsitError unless `value` is an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        raise UdcsitError(f"`{argument}` must be {type_description}; got a value of type {type(value).__name__}")


def validate_minimum(minimum: float, **arguments: float | None) -> None:
    """Raise UdcsitError unless each argument that is not None is >= `minimum`. NaN is rejected."""
    for argument, value in arguments.items():
        if value is None:
            continue
        try:
            _build_minimum_adapter(minimum).validate_python(value)
        except pydantic.ValidationError:
            raise UdcsitError(f"{argument}={value} is not valid; it must be at least {minimum}") from None


def validate_integer(argument: str, value: object, minimum: int) -> int:
    """Return `value` as an int, or raise UdcsitError unless it is an integer >= `minimum`.

    Any type with `__index__` is accepted, such as a NumPy integer. A bool is rejected.
    """
    try:
        integer = _build_integer_adapter().validate_python(value)
    except pydantic.ValidationError:
        raise UdcsitError(f"{argument}={value!r} is not valid; it must be an integer") from None
    validate_minimum(minimum, **{argument: integer})
    return integer


def validate_integers(minimum: int, **arguments: int | None) -> None:
    """Raise UdcsitError unless each argument that is not None is an integer >= `minimum`."""
    for argument, value in arguments.items():
        if value is not None:
            validate_integer(argument, value, minimum)


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and append the number of remaining items."""
    names = [str(item) for item in items]
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


# The adapters are built on first use, so that they add nothing to the import time.
@cache
def _build_minimum_adapter(minimum: float) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(Annotated[Any, pydantic.Field(ge=minimum)])


@cache
def _build_integer_adapter() -> pydantic.TypeAdapter[int]:
    return pydantic.TypeAdapter(Annotated[pydantic.StrictInt, pydantic.BeforeValidator(_convert_integer_like)])


def _convert_integer_like(value: object) -> object:
    """Convert a value with `__index__` to an int, since `StrictInt` rejects NumPy integers."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        return value
    try:
        return operator.index(value)
    except TypeError:  # an array that is not a single integer
        return value
