"""`udcsit export`: a dataset in the official `.npy` layout with an annotation file, for existing training code."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import get_file_stem
from udcsit_datasets.format.manifest import Manifest, SplitLiteral, Subset
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.io.files import expand_path, is_missing_or_empty, stage_directory, validate_free_space
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.resources import allocate_pooled_array
from udcsit_datasets.io.revisions import StorageOptions, open_revision, validate_unpublished_path
from udcsit_datasets.io.urls import redact_url, validate_local_path
from udcsit_datasets.labels import UNKNOWN_INDEX

from ..concurrency import map_on_threads
from ..pipeline.subsets import SubsetSelection
from ..sources.export_metadata import EXPORT_DIRECTORIES, EXPORT_METADATA_FILENAME, ExportGroup, ExportMetadata
from ..sources.official import OFFICIAL_ANNOTATION_FILENAME, UDCSIT_CREDIT
from ..sources.tables.annotations import OFFICIAL_SPLITS, encode_official_annotations
from ..storage.pixel_reader import SelectedRow, SelectedRows, select_rows

_FLOAT32_BYTES = 4


def export(
    dataset: str | Path,
    output: str | Path,
    *,
    split: SplitLiteral | None = None,
    where: Mapping[str, Any] | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> int:
    """Write the official layout: `<split>/{GT,input}/<id>.npy` as (H, W, C) float32, and the annotation file.

    Args:
        dataset: A dataset's directory or URL, or a published revision as `target@tag`.
        output: A directory that is new or empty.
        split: Write only this split.
        where: Write only the pairs with these labels, as in `{"streak": True}`.
        progress: Show progress on stderr.
        storage_options: The arguments of the fsspec file system, if `dataset` is a URL.

    Returns:
        The number of exported pairs.

    Raises:
        UdcsitError: If `output` is not empty, no pair is selected, disk space is insufficient, or a shard is corrupt.

    Example:
        >>> export("udcsit", "official", split="validation")
        2
    """
    validate_local_path("`output`", output)
    revision = open_revision(dataset, storage_options=storage_options)
    manifest = revision.manifest
    output_directory = expand_path(output).resolve()
    validate_unpublished_path(output_directory)
    if not is_missing_or_empty(output_directory):
        raise UdcsitError(f"{output}: it exists and is not an empty directory; choose another -o")
    rows = select_rows(revision, split, where)
    if not rows:
        raise UdcsitError(f"{redact_url(dataset)}: no pair matches where={where}; `udcsit info` lists the label counts")
    required_bytes = sum(_compute_exported_bytes(pairs, row) for _, pairs, row in rows)

    with stage_directory(output_directory) as staging_directory:
        validate_free_space(output_directory.parent, required_bytes)
        annotation_rows = _write_pairs(staging_directory, rows, progress)
        annotation_filename = OFFICIAL_ANNOTATION_FILENAME if UDCSIT_CREDIT in manifest.credits else "annotations.csv"
        (staging_directory / annotation_filename).write_bytes(encode_official_annotations(annotation_rows))
        (staging_directory / "CREDIT.txt").write_text(_format_credits(manifest), "utf-8")
        subsets = _describe_subsets(manifest, len(rows), SubsetSelection(split, where or {}))
        for split_name in {name for name, _, _ in rows}:
            metadata = _build_export_metadata(manifest, split_name, rows, subsets)
            metadata_path = staging_directory / OFFICIAL_SPLITS[split_name] / EXPORT_METADATA_FILENAME
            metadata_path.write_text(metadata.model_dump_json(indent=1), "utf-8")
    return len(rows)


def _compute_exported_bytes(pairs: PairTable, row: int) -> int:
    frame_count = 2 if pairs.has_column("gt") else 1
    return frame_count * math.prod(pairs.shapes[row]) * _FLOAT32_BYTES


def _write_pairs(directory: Path, rows: SelectedRows, progress: bool) -> list[dict[str, Any]]:
    """Write the `.npy` files of `rows` concurrently, and return each pair's row of the annotation file."""

    def write_pair(selected_row: SelectedRow) -> dict[str, Any]:
        split, pairs, row = selected_row
        pair_id = pairs.ids[row]
        split_directory = directory / OFFICIAL_SPLITS[split]
        for column in filter(pairs.has_column, EXPORT_DIRECTORIES):
            column_directory = split_directory / EXPORT_DIRECTORIES[column]
            # Without `parents=True`, a staging directory that has been removed is an error.
            split_directory.mkdir(exist_ok=True)
            column_directory.mkdir(exist_ok=True)
            np.save(
                column_directory / f"{get_file_stem(pair_id)}.npy", _to_channels_last(pairs.read_frame(column, row))
            )
        advance_progress(1)
        labels = {
            label: None if indices[row] == UNKNOWN_INDEX else indices[row] for label, indices in pairs.labels.items()
        }
        return {"id": pair_id, "split": split, SCENE_COLUMN: pairs.scenes[row], **labels}

    with track_progress("Exporting", len(rows), progress) as advance_progress:
        return list(map_on_threads(write_pair, rows))


def _to_channels_last(frame: np.ndarray) -> np.ndarray:
    """Convert a (C, H, W) frame to (H, W, C) float32. An (H, W) mask is returned unchanged."""
    if frame.ndim == 2:
        return frame
    channel_count, height, width = frame.shape
    result = allocate_pooled_array((height, width, channel_count), np.float32)
    result[...] = cv2.merge(list(frame)).reshape(result.shape)
    return result


def _describe_subsets(manifest: Manifest, exported_count: int, selection: SubsetSelection) -> list[Subset]:
    """Return the dataset's subset records, and one more if the export omits some of its pairs."""
    subsets = list(manifest.subsets)
    total_count = sum(split.row_count for split in manifest.splits.values())
    if exported_count < total_count:
        criteria = " ".join(selection.cli_arguments)
        subsets.append(Subset(of=f"revision {manifest.revision}", pairs=total_count, chosen_by=criteria))
    return subsets


def _build_export_metadata(manifest: Manifest, split: str, rows: SelectedRows, subsets: list[Subset]) -> ExportMetadata:
    """Describe the `rows` that are in `split`, grouped by their credits and encoding."""
    pair_credits = manifest.get_credits_by_pair()
    grouped_ids = defaultdict(list)
    for row_split, pairs, row in rows:
        if row_split == split:
            pair_id = pairs.ids[row]
            credits = tuple(pair_credits[split, pair_id])
            grouped_ids[credits, pairs.encodings[row]].append(pair_id)
    groups = [
        ExportGroup(credits=list(credits), encoding=encoding, ids=pair_ids)
        for (credits, encoding), pair_ids in grouped_ids.items()
    ]
    fields = {"split": split, "dtype": manifest.splits[split].dtype, "groups": groups, "subsets": subsets}
    return ExportMetadata.model_validate(fields)


def _format_credits(manifest: Manifest) -> str:
    lines = [f"Exported from {manifest.description}.", f"Licence: {manifest.license}"]
    lines += [f"{credit.name}: {credit.authors}. {credit.url}".strip() for credit in manifest.credits]
    return "\n".join(lines) + "\n"
