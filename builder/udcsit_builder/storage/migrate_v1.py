"""Migration of format 1, which version 0.1.0 wrote, to the current structures.

Format 1 lacks some columns. Its manifest has one origin, and no pair records, labels or source hashes. Each function
returns data of the current format unchanged, so callers do not check the version.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa

from udcsit_datasets.format.manifest import Credit, Manifest, OriginRecord, PairRecord
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.image.bayer import UDCSIT_CELL

type LabelsByName = Mapping[tuple[str, str], Mapping[str, Any]]
"""The labels and the scene of each pair, by split and id."""

_MISSING_METADATA_COLUMNS = ("doubt", SCENE_COLUMN, "applied_shift")
_MISSING_COLUMN_DEFAULTS: dict[str, Any] = {
    "colour_matrix": [],
    "glare_map": None,
    "shimmer_map": None,
    **dict.fromkeys(_MISSING_METADATA_COLUMNS),
}


def migrate_row(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a row with a default for each missing column."""
    return _MISSING_COLUMN_DEFAULTS | values


def migrate_metadata_table(table: pa.Table) -> pa.Table:
    """Return `table` with a column of nulls for each missing column that is read without the pixels."""
    for name in _MISSING_METADATA_COLUMNS:
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table)))
    return table


def migrate_origins(
    manifest: Manifest, metadata_tables: Iterable[pa.Table], known_credits: Collection[Credit]
) -> list[OriginRecord]:
    """Return the origins that the records of `migrate_pair_records` refer to.

    Version 0.1.0 cropped all of a user's own pairs, and assumed that every four-plane array was mirrored. The
    settings state both, so that a later build from the same files produces the same pixels.

    Args:
        manifest: The dataset's manifest.
        metadata_tables: The metadata table of each shard.
        known_credits: The credits of the known datasets, whose pairs were stored unchanged.
    """
    if manifest.format_version != 1:
        return manifest.origins
    ((origin, _),) = manifest.count_pairs_by_origin()
    if origin.settings.get("simulation") or any(credit in known_credits for credit in origin.credits):
        return [origin]
    is_mirrored = any(list(UDCSIT_CELL) in table["bayer_cell"].to_pylist() for table in metadata_tables)
    settings = origin.settings | {"needs_shifts": True, "mirrored": is_mirrored}
    return [origin.model_copy(update={"settings": settings})]


def migrate_pair_records(manifest: Manifest, labels: LabelsByName) -> list[PairRecord]:
    """Return a record for each pair that `manifest` or `labels` names.

    Format 1 does not record which values were overrides, so every value is marked as one. A stored pair is named only
    in its shards, so it gets no record if all of those are corrupt.
    """
    if manifest.format_version != 1:
        return manifest.pairs
    excluded_names = [(pair.split, pair.id) for pair in manifest.left_out]
    names = dict.fromkeys([*labels, *excluded_names])
    overrides = {(override.split, override.id): override for override in manifest.overrides}
    moved_pair_overrides = {override.id: override for name, override in overrides.items() if name not in names}
    records = []
    for name in names:
        split, pair_id = name
        values: dict[str, Any] = {"split": split}
        override = overrides.get(name, moved_pair_overrides.get(pair_id))
        if override and override.shift:
            values["shift"] = override.shift
        elif override:
            values["drop"] = True
        known_labels = [label for label, value in labels.get(name, {}).items() if value is not None]
        overruled: dict[str, Any] = dict.fromkeys([*values, *known_labels], ())
        records.append(PairRecord(id=pair_id, split=split, origin=0, source_hash="", cells=values, overruled=overruled))
    return records
