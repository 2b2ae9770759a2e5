"""Annotation files, which give each pair a split, labels and a scene, and may drop it or set its shift."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.manifest import AnnotationValue
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.io.markup import collapse_whitespace, escape_spreadsheet_text
from udcsit_datasets.labels import FLARES, LABELS

from ..names import SPLIT_NAMES, normalize_word
from .reader import TableRow, normalize_id, parse_integer, read_rows

ANNOTATION_COLUMN_ALIASES = {
    "id": ("id", "filename", "file", "name", "image", "pair", "pairid", "imageid"),
    "split": ("dataset", "split", "set", "subset"),
    "environment": ("indooroutdoor", "environment"),
    "time_of_day": ("daynight", "nodistinctiondaynight", "timeofday"),
    **{flare: (flare, f"{flare}s") for flare in FLARES},
    "light_source": ("lightsource", "lightsources", "light"),
    SCENE_COLUMN: ("scene", "sceneid", "scenename"),
    "dy": ("dy", "shifty"),
    "dx": ("dx", "shiftx"),
    "drop": ("drop",),
}
"""The normalized headers that denote each column. The labels are in the order of the official header."""
OFFICIAL_SPLITS = {"train": "training", "validation": "validation", "test": "test"}
"""The official dataset's name for each split."""

_OFFICIAL_HEADER = ("Filename", "Dataset", "Indoor/Outdoor", "Day/Night", "Glare", "Shimmer", "Streak", "LightSource")
_OFFICIAL_LABEL_NUMBERS = {
    "environment": (1, 3),
    "time_of_day": (1, 2, 3),
    "light_source": (0, 1, 2, 3),
    **dict.fromkeys(FLARES, (0, 1)),
}
"""The number that the official annotation file uses for each label index."""
_LABEL_SYNONYMS = {
    "environment": {"indoors": 0, "outdoors": 1},
    "time_of_day": {"daytime": 1, "nighttime": 2},
    "light_source": {"no": 0, "nolight": 0, "sunlight": 1, "naturallight": 1, "artificiallight": 2},
    **{flare: {"no": 0, "n": 0, "absent": 0, "yes": 1, "y": 1, "present": 1} for flare in FLARES},
}
"""The label index of each word that is accepted besides the class names."""
_BLANK_FIELDS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null")
"""The texts that spreadsheets and pandas write for a missing value."""
_UNKNOWN_WORD = "unknown"
"""The text that clears a value."""
_SPLIT_VALUES: dict[str, AnnotationValue] = {**SPLIT_NAMES, _UNKNOWN_WORD: None}
_DROP_VALUES: dict[str, AnnotationValue] = {
    **dict.fromkeys(("drop", "yes", "y", "x", "true", "1"), True),
    **dict.fromkeys(("keep", "no", "n", "false", "0", _UNKNOWN_WORD), None),
}
_MAX_SCENE_LENGTH = 200
_REFORMATTED_ID_PATTERN = re.compile(
    r"[0-9]{1,3}([,.' \u00a0\u202f][0-9]{3})+"  # thousands separators
    r"|[0-9.,]+[eE]\+(?!00)[0-9]+"  # scientific notation
    r"|#[A-Z0/]+[!?]"  # a formula error such as #REF!
)


@dataclass(frozen=True)
class AnnotationRecord:
    """The values that one row of an annotation file assigns to a pair id."""

    id: str
    values: Mapping[str, AnnotationValue]
    """The values of the columns that are not blank. None clears a value."""
    row: TableRow | None = None
    """The table row, or None if the record comes from a dataset."""
    overruled: Mapping[str, tuple[AnnotationValue, ...]] = field(default_factory=dict)
    """For each column with an override, the values that the override replaced."""

    @cached_property
    def key(self) -> str:
        """The normalized id, by which the record is matched to a pair."""
        return normalize_id(self.id)

    @property
    def split(self) -> str | None:
        """The split that the record assigns, if any."""
        split = self.values.get("split")
        return split if isinstance(split, str) else None

    def validate_id_format(self) -> None:
        """Raise UdcsitError if a spreadsheet appears to have reformatted the id. Call it only if no pair has the id."""
        if _REFORMATTED_ID_PATTERN.fullmatch(self.id):
            raise self.make_error(f"the id {self.id!r} looks reformatted by a spreadsheet; format that column as text")

    def make_error(self, cause: str) -> UdcsitError:
        """Return an error whose message is the record's location followed by `cause`."""
        if self.row:
            return self.row.make_error(cause)
        return UdcsitError(f"the stored annotation record for {self.id}: {cause}")


def read_annotations(path: Path, display_name: str, requires_label_column: bool = False) -> list[AnnotationRecord]:
    """Read the annotation file at `path`, which messages call `display_name`.

    Its header needs an id column and one other known column, which with `requires_label_column` must be a label.
    """
    value_columns = LABELS.keys() if requires_label_column else ANNOTATION_COLUMN_ALIASES.keys() - {"id"}

    def is_header(columns: set[str]) -> bool:
        return "id" in columns and not columns.isdisjoint(value_columns)

    expected_header = f"Filename and at least one of {', '.join(_OFFICIAL_HEADER[1:])}, Scene, drop, or dy and dx"
    rows = read_rows(path, display_name, ANNOTATION_COLUMN_ALIASES, is_header, expected_header)
    return [parse_record(row, row.fields["id"]) for row in rows]


def parse_record(row: TableRow, pair_id: str) -> AnnotationRecord:
    """Parse the annotation columns of `row` into a record for `pair_id`."""
    if not pair_id:
        raise row.make_error("it has labels but no file name; add the name or remove the row")
    fields = {column: text for column, text in row.fields.items() if text.casefold() not in _BLANK_FIELDS}
    values: dict[str, AnnotationValue] = {label: _parse_label(row, label) for label in LABELS if label in fields}
    if "split" in fields:
        values["split"] = _parse_choice(row, "split", _SPLIT_VALUES, "training, validation or test")
    if SCENE_COLUMN in fields:
        values[SCENE_COLUMN] = _parse_scene(row)
    if "drop" in fields:
        values["drop"] = _parse_choice(row, "drop", _DROP_VALUES, "yes or no")
    if "dy" in fields or "dx" in fields:
        values["shift"] = _parse_shift(row, fields.get("dy", ""), fields.get("dx", ""))
    return AnnotationRecord(pair_id, values, row)


def _parse_choice(
    row: TableRow, column: str, values_by_spelling: Mapping[str, AnnotationValue], choices_text: str
) -> AnnotationValue:
    """Return the value that the field in `column` spells, or raise UdcsitError that suggests `choices_text`."""
    text = row.fields[column]
    number = parse_integer(text)
    spelling = normalize_word(text) if number is None else str(number)
    if spelling not in values_by_spelling:
        raise row.make_error(f"{text!r} is not a valid value for {column}; use {choices_text}")
    return values_by_spelling[spelling]


def _parse_label(row: TableRow, label: str) -> AnnotationValue:
    indices_by_spelling, choices_text = _build_label_choices(label)
    return _parse_choice(row, label, indices_by_spelling, choices_text)


@cache
def _build_label_choices(label: str) -> tuple[Mapping[str, AnnotationValue], str]:
    """Return the label index of every accepted spelling, and the list of choices for an error message."""
    numbers = _OFFICIAL_LABEL_NUMBERS[label]
    class_names = LABELS[label]
    indices_by_spelling: dict[str, AnnotationValue] = {
        **{str(number): index for index, number in enumerate(numbers)},
        **{normalize_word(str(name)): index for index, name in enumerate(class_names)},
        **_LABEL_SYNONYMS[label],
        _UNKNOWN_WORD: None,
    }
    choices_text = ", ".join(f"{number} ({name})" for number, name in zip(numbers, class_names, strict=True))
    return indices_by_spelling, choices_text


def _parse_scene(row: TableRow) -> AnnotationValue:
    """Return the scene name in a form that is independent of case, spacing and a spreadsheet's number format."""
    text = normalize_filename(row.fields[SCENE_COLUMN]).removeprefix("'")
    name = collapse_whitespace(text)
    if len(name) > _MAX_SCENE_LENGTH:
        raise row.make_error(f"a scene name may have at most {_MAX_SCENE_LENGTH} characters; got {len(name)}")
    if name in (_UNKNOWN_WORD, ""):
        return None
    number = parse_integer(name)
    return name if number is None else str(number)


def _parse_shift(row: TableRow, dy_text: str, dx_text: str) -> AnnotationValue:
    """Return (dy, dx), or None if one field is "unknown" and the other is "unknown" or blank."""
    words = {normalize_word(dy_text), normalize_word(dx_text)} - {""}
    if words == {_UNKNOWN_WORD}:
        return None
    dy = _parse_offset(dy_text)
    dx = _parse_offset(dx_text)
    if dy is None or dx is None:
        raise row.make_error(f"dy and dx must both be integers, in pixels; got {dy_text!r} and {dx_text!r}")
    return dy, dx


def _parse_offset(text: str) -> int | None:
    """Return the integer in `text`, or None. Unlike an id, an offset loses no digits in scientific notation."""
    if re.fullmatch(r"[+-]?[0-9](\.[0-9]+)?[eE]\+0[0-9]", text) and float(text).is_integer():
        return int(float(text))
    return parse_integer(text)


def encode_official_annotations(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Return an annotation file in the official CSV format, with a Scene column if any row has a scene.

    Every row needs an id, a split, and a label index or None for every label.
    """
    rows = list(rows)
    labels = [column for column in ANNOTATION_COLUMN_ALIASES if column in LABELS]
    has_scenes = any(row.get(SCENE_COLUMN) for row in rows)
    header = list(_OFFICIAL_HEADER)
    if has_scenes:
        header.append(SCENE_COLUMN.title())
    lines = [header]
    for row in rows:
        line = [row["id"], OFFICIAL_SPLITS[row["split"]]]
        line += [_format_label(label, row[label]) for label in labels]
        if has_scenes:
            line.append(row[SCENE_COLUMN] or "")
        lines.append(line)
    return encode_csv(lines)


def _format_label(label: str, label_index: int | None) -> str:
    return "" if label_index is None else str(_OFFICIAL_LABEL_NUMBERS[label][label_index])


def encode_csv(lines: Iterable[Iterable[str]]) -> bytes:
    """Return `lines` as CSV in UTF-8 with a byte order mark, with every field escaped for spreadsheet programs."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerows(map(escape_spreadsheet_text, line) for line in lines)
    return buffer.getvalue().encode("utf-8-sig")
