"""The difference between two revisions, computed from their annotation tables."""

from dataclasses import dataclass, field
from typing import Any

from udcsit_datasets.errors import format_truncated_list
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.labels import ANNOTATION_COLUMNS, LABELS, get_label_value

from .annotations import read_annotation_tables
from .migrate_v1 import migrate_metadata_table

_PIXEL_COLUMNS = ("pixel_hash", "black_level", "white_level", "bayer_cell")
"""The columns that identify a pair's raw values and their interpretation."""
_MAX_LISTED_IDS = 20


@dataclass
class RevisionDiff:
    """The pairs that differ between two revisions. Each entry has the pair's `id` and `split`.

    Attributes:
        added: The pairs that only the new revision has.
        removed: The pairs that only the old revision has.
        relabelled: The pairs whose split or annotations differ. `changes` has [old, new] for each such column.
        changed_pixels: The pairs whose raw values, levels or Bayer cell differ.
        changed_maps: The other pairs of both revisions, if the revisions have different versions of the maps.
    """

    added: list[dict[str, Any]] = field(default_factory=list)
    removed: list[dict[str, Any]] = field(default_factory=list)
    relabelled: list[dict[str, Any]] = field(default_factory=list)
    changed_pixels: list[dict[str, Any]] = field(default_factory=list)
    changed_maps: list[dict[str, Any]] = field(default_factory=list)

    def format_summary(self) -> list[str]:
        """Return one line for each non-empty category. Published cards store these lines."""
        lines = []
        for category, entries in vars(self).items():
            if entries:
                title = category.replace("_", " ").capitalize()
                pair_ids = format_truncated_list((entry["id"] for entry in entries), _MAX_LISTED_IDS)
                lines.append(f"{title} ({len(entries)}): {pair_ids}")
        return lines


def compute_diff(old: Revision, new: Revision) -> RevisionDiff:
    """Compare two revisions. A pair that has moved to another split counts as relabelled."""
    old_rows = _read_rows(old)
    new_rows = _read_rows(new)
    # A pair that is no longer in its old split has either moved or been removed.
    previous_splits = {pair_id: split for split, pair_id in old_rows if (split, pair_id) not in new_rows}
    result = RevisionDiff()
    for (split, pair_id), new_row in new_rows.items():
        entry: dict[str, Any] = {"id": pair_id, "split": split}
        old_split = split if (split, pair_id) in old_rows else previous_splits.pop(pair_id, None)
        if old_split is None:
            result.added.append(entry)
            continue
        old_row = old_rows.pop((old_split, pair_id))
        changed_columns = [column for column in ("split", *ANNOTATION_COLUMNS) if old_row[column] != new_row[column]]
        if changed_columns:
            changes = {column: [old_row[column], new_row[column]] for column in changed_columns}
            result.relabelled.append(entry | {"changes": changes})
        if any(old_row[column] != new_row[column] for column in _PIXEL_COLUMNS):
            result.changed_pixels.append(entry)
        elif old.manifest.maps_version != new.manifest.maps_version:
            result.changed_maps.append(entry)
    result.removed = [{"id": pair_id, "split": split} for split, pair_id in old_rows]
    return result


def _read_rows(revision: Revision) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the compared columns by (split, id), with label names instead of label indices."""
    rows = {}
    for split, table in read_annotation_tables(revision).items():
        for row in migrate_metadata_table(table).select(["id", *ANNOTATION_COLUMNS, *_PIXEL_COLUMNS]).to_pylist():
            label_names = {label: get_label_value(label, row[label]) for label in LABELS}
            rows[split, row["id"]] = row | label_names | {"split": split}
    return rows
