"""The `where` filter, which selects pairs, and the `balance` option, which weights them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.labels import CLASS_NAMES, LABELS, UNKNOWN_INDEX, get_label_index, get_label_value

type Where = Mapping[str, Any] | None
type Balance = str | Sequence[str] | Mapping[str, Mapping[Any, float]] | Sequence[float] | np.ndarray | None


class NoCandidatesError(UdcsitError):
    """No selected pair contains the flare type of `focus`, or has a positive weight."""


def select_rows(pairs: PairTable, where: Where) -> np.ndarray:
    """Return the indices of the rows that match `where`. Raise UdcsitError if there are none."""
    rows = np.flatnonzero(compute_selection_mask(pairs, where))
    if len(rows) == 0:
        value_counts = {column: Counter(pairs.get_values(column)) for column in where or ()}
        raise UdcsitError(f"where={where} selects no pairs. The dataset has {format_value_counts(value_counts)}")
    return rows


def compute_selection_mask(pairs: PairTable, where: Where) -> np.ndarray:
    """Return whether each row meets every condition of `where`: a value, a collection of values, or a predicate."""
    conditions = where or {}
    if not isinstance(conditions, Mapping):
        raise UdcsitError(f'where={where!r} is not valid; pass a dict such as {{"streak": True}}')
    is_selected = np.ones(len(pairs), bool)
    for column, condition in conditions.items():
        values = _get_scalar_values(pairs, column)
        if callable(condition):
            is_selected &= _match_predicate(column, values, condition)
        else:
            is_selected &= _match_values(column, values, condition)
    return is_selected


def format_value_counts(value_counts: Mapping[str, Counter[Any]]) -> str:
    """Format the most common values of each column, for an error message."""
    descriptions = []
    for column, counts in value_counts.items():
        entries = (f"{_decode_value(column, value)!r} ({count} pairs)" for value, count in counts.most_common())
        descriptions.append(f"{column}: {format_truncated_list(entries)}")
    return "; ".join(descriptions)


def parse_balance_columns(balance: Balance) -> list[str]:
    """Validate the type of `balance`, and return the columns that it names. None and per-pair weights name none."""
    if balance is None:
        return []
    if isinstance(balance, str):
        return [balance]
    if isinstance(balance, Mapping):
        if all(isinstance(column, str) and _is_weight_mapping(weights) for column, weights in balance.items()):
            return [str(column) for column in balance]
    elif isinstance(balance, Iterable):
        entries = list(balance)
        if all(isinstance(entry, str) for entry in entries):
            return [str(column) for column in entries]
        if all(map(_is_number, entries)):
            return []
    raise UdcsitError(
        f"balance={balance!r:.80} is not valid; pass a column, a list of columns, "
        'weights such as {"streak": {True: 3, False: 1}}, or one weight for each pair'
    )


def validate_balance_values(pairs: PairTable, balance: Balance) -> None:
    """Raise UdcsitError if `balance` weights a value that no pair has, since a typo would be silently ignored.

    The values of a label are validated against its list of classes when they are encoded.
    """
    if not isinstance(balance, Mapping):
        return
    for column, weights in balance.items():
        counts = Counter(_get_scalar_values(pairs, column))
        if column in LABELS:
            continue
        if unknown_values := [value for value in weights if value not in counts]:
            raise UdcsitError(
                f"balance[{column!r}] names {format_truncated_list(map(repr, unknown_values))}, which no pair has; "
                f"the dataset has {format_value_counts({column: counts})}"
            )


def compute_row_weights(pairs: PairTable, rows: np.ndarray, balance: Balance) -> np.ndarray | None:
    """Return the sampling weight of each of `rows`, or None if `balance` is None."""
    if balance is None:
        return None
    if columns := parse_balance_columns(balance):
        value_weights = balance if isinstance(balance, Mapping) else {}
        weights = _compute_balanced_weights(pairs, rows.tolist(), columns, value_weights)
    elif len(balance) == len(pairs):
        weights = np.asarray(balance, float)[rows]
    else:
        raise UdcsitError(
            f"balance has {len(balance)} weights, but the dataset has {len(pairs)} pairs; pass one weight per pair"
        )
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        raise UdcsitError(f"the weights of balance must be finite and >= 0; got {balance!r:.80}")
    if not weights.any():
        raise NoCandidatesError("balance gives every selected pair the weight 0; change `balance` or `where`")
    return weights


def _compute_balanced_weights(
    pairs: PairTable, rows: list[int], columns: list[str], value_weights: Mapping[str, Mapping[Any, float]]
) -> np.ndarray:
    """Give each combination of values in `columns` the same total weight, multiplied by its `value_weights`.

    An unknown label counts as one more value.
    """
    values_by_column = {}
    for column in columns:
        values = _get_scalar_values(pairs, column)
        values_by_column[column] = [values[row] for row in rows]
    for column, values in values_by_column.items():
        if column in LABELS and set(values) == {UNKNOWN_INDEX}:
            raise NoCandidatesError(
                f"balance={column!r} requires that label, but no selected pair has it; choose another column"
            )
    combinations = list(zip(*values_by_column.values(), strict=True))
    combination_counts = Counter(combinations)
    row_weights = np.array([1 / combination_counts[combination] for combination in combinations])
    for column, weights in value_weights.items():
        weight_by_value = {_encode_value(column, value): weight for value, weight in weights.items()}
        row_weights *= [weight_by_value.get(value, 0) for value in values_by_column[column]]
    return row_weights


def _match_values(column: str, values: list[Any], condition: Any) -> list[bool]:
    """Return whether each of `values` equals `condition`, or is in it if it is a collection."""
    is_collection = isinstance(condition, Iterable) and not isinstance(condition, str)
    requested_values = condition if is_collection else [condition]
    accepted_values = {_encode_value(column, value) for value in requested_values}
    if any(isinstance(value, str) for value in values):  # Ids are strings, even if they consist of digits.
        accepted_values |= {str(value) for value in accepted_values if isinstance(value, Integral)}
    return [value in accepted_values for value in values]


def _match_predicate(column: str, values: list[Any], predicate: Callable[[Any], Any]) -> list[bool]:
    """Return whether `predicate` accepts each of `values`. A missing value never matches."""
    arguments = [_decode_value(column, value) for value in values]
    _validate_predicate(column, predicate, arguments)
    return [argument is not None and bool(predicate(argument)) for argument in arguments]


def _validate_predicate(column: str, predicate: Callable[[Any], Any], arguments: list[Any]) -> None:
    """Raise UdcsitError if `predicate` distinguishes between numbers but not between the strings that it receives."""
    if column in CLASS_NAMES:
        strings = list(CLASS_NAMES[column])
        numbers = list(range(len(strings) + 2))  # An annotation file's integers go up to one above the class count.
    else:
        strings = [argument for argument in set(arguments) if isinstance(argument, str) and argument.isdecimal()]
        numbers = list(map(int, strings))
    if strings and _count_outcomes(predicate, strings) < _count_outcomes(predicate, numbers):
        raise UdcsitError(
            f"where[{column!r}] compares with a number, but its function receives strings: "
            f"{format_truncated_list(map(repr, strings))}"
        )


def _count_outcomes(predicate: Callable[[Any], Any], arguments: list[Any]) -> int:
    """Return how many distinct truth values `predicate` returns for `arguments`, or 0 if it raises an error."""
    try:
        return len({bool(predicate(argument)) for argument in arguments})
    except (TypeError, AttributeError, LookupError, ValueError):
        return 0


def _get_scalar_values(pairs: PairTable, column: str) -> list[Any]:
    values = pairs.get_values(column)
    if any(isinstance(value, list | dict) for value in values):
        raise UdcsitError(f"column {column!r} has several values per pair; `where` and `balance` need a scalar column")
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.number) or getattr(value, "ndim", None) == 0


def _is_weight_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_is_number, value.values()))


def _encode_value(column: str, value: Any) -> Any:
    """Convert a user's value to its form in `column`, which is the label index for a label."""
    if getattr(value, "ndim", None) == 0:  # A tensor's hash is not that of its value.
        value = value.item()
    return get_label_index(column, value) if column in LABELS else value


def _decode_value(column: str, value: Any) -> Any:
    """Convert a value of `column` to the user's form, which is the class name or bool for a label."""
    return get_label_value(column, value) if column in LABELS else value
