"""The six labels that people gave each UDC-SIT pair, and row selection by label."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .errors import UdcsitError, validate_choice, validate_type
from .format.scene_column import SCENE_COLUMN

CLASS_NAMES = {
    "environment": ("indoor", "outdoor"),
    "time_of_day": ("no_distinction", "day", "night"),
    "light_source": ("none", "natural", "artificial", "both"),
}
"""The class names of each categorical label."""
FLARES = ("glare", "shimmer", "streak")
"""The boolean labels, one for each flare type."""
LABELS: dict[str, tuple[Any, ...]] = {**CLASS_NAMES, **dict.fromkeys(FLARES, (False, True))}
"""The values of each label. A label index is a position in one of these tuples."""
UNKNOWN_INDEX = -1
"""The label index of a missing value."""
ANNOTATION_COLUMNS = (*LABELS, SCENE_COLUMN)
"""The columns that annotation files fill."""

LABEL_GROUPS: dict[str, dict[str, Any]] = {
    "Indoor": {"environment": "indoor"},
    "Outdoor": {"environment": "outdoor"},
    "No distinction": {"time_of_day": "no_distinction"},
    "Day": {"time_of_day": "day"},
    "Night": {"time_of_day": "night"},
    "Glare": {"glare": True},
    "Shimmer": {"shimmer": True},
    "Streak": {"streak": True},
    "No light": {"light_source": "none"},
    "Sunlight": {"light_source": "natural"},
    "Artificial light": {"light_source": "artificial"},
    "Both lights": {"light_source": "both"},
}
"""The `where` filter of each row of the paper's Tables B.3 and C.1."""

type LabelIndices = Mapping[str, np.ndarray]
"""For each label, the label index of every row."""


def get_label_index(label: str, value: Any) -> int:
    """Return the label index of `value`, which is a class name, a bool, or None for unknown."""
    validate_choice("label", label, LABELS)
    if value is None:
        return UNKNOWN_INDEX
    if label in CLASS_NAMES and isinstance(value, int | np.integer):
        class_names = ", ".join(map(repr, CLASS_NAMES[label]))
        raise UdcsitError(
            f"{label}={value} is ambiguous, since the annotation file and the column number the classes differently; "
            f"use {class_names}"
        )
    validate_choice(label, value, LABELS[label])
    return LABELS[label].index(value)


def get_label_value(label: str, index: int | None) -> Any:
    """Return the class name or bool that a label index stands for, or None if it is unknown."""
    if index is None or index == UNKNOWN_INDEX:
        return None
    return LABELS[label][int(index)]


def parse_label_filter(where: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the label indices that `where` accepts. It maps each label to one value or a collection of values."""
    validate_type("where", where, Mapping, 'a dict, such as {"streak": True}')
    accepted_indices = {}
    for label, selection in where.items():
        validate_choice("label", label, LABELS)
        is_collection = isinstance(selection, Iterable) and not isinstance(selection, str)
        values = selection if is_collection else [selection]
        accepted_indices[label] = [get_label_index(label, value) for value in values]
    return accepted_indices


def read_label_indices(table: pa.Table) -> dict[str, np.ndarray]:
    """Return each label column of `table` as an array of label indices."""
    if missing_labels := [label for label in LABELS if label not in table.column_names]:
        raise UdcsitError(f"the dataset lacks the label columns {', '.join(missing_labels)}; do not remove them")
    return {label: table[label].cast(pa.int64()).fill_null(UNKNOWN_INDEX).to_numpy() for label in LABELS}


def match_labels(label_indices: LabelIndices, where: Mapping[str, Any]) -> np.ndarray:
    """Return a boolean mask of the rows that satisfy every condition of `where`."""
    row_count = len(label_indices["streak"])
    is_selected = np.ones(row_count, bool)
    for label, accepted_indices in parse_label_filter(where).items():
        is_selected &= np.isin(label_indices[label], accepted_indices)
    return is_selected


def count_label_groups(label_indices: LabelIndices) -> dict[str, int]:
    """Count the rows in each label group, as one column of the paper's Table B.3 does."""
    counts = {name: int(match_labels(label_indices, where).sum()) for name, where in LABEL_GROUPS.items()}
    has_unknown_label = np.any([indices == UNKNOWN_INDEX for indices in label_indices.values()], axis=0)
    return {**counts, "With unknown labels": int(has_unknown_label.sum()), "Total": len(has_unknown_label)}


def sample_systematically(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` of `rows` at equal intervals from a random offset, and return them sorted.

    Every contiguous range of `rows` is sampled in proportion to its length, to within one row.
    """
    positions = (np.arange(count) + rng.random()) * len(rows) / count
    return np.sort(rows[positions.astype(int)])


def sample_stratified_rows(columns: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` row indices, stratified by each combination of values in `columns`, to within one row."""
    tie_breaker = rng.random(len(columns[0]))
    sorted_rows = np.lexsort([tie_breaker, *reversed(columns)])
    return sample_systematically(sorted_rows, count, rng)
