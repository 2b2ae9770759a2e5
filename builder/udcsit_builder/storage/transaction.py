"""The transaction that turns staged shards into a dataset's current revision.

Shards are named after their content, so new shards can be moved in beside the old ones. The metadata files that list
the shards are then replaced atomically, and only after that are the old shards removed.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from udcsit_datasets.format.ids import compute_dataset_fingerprint
from udcsit_datasets.format.manifest import (
    ANNOTATIONS_CONFIG,
    CARD_FILENAME,
    DATASET_DICT_FILENAME,
    INFO_FILENAME,
    MANIFEST_FILENAME,
    PREVIEW_CONFIG,
    STATE_FILENAME,
    Manifest,
    Shard,
    Split,
)
from udcsit_datasets.format.provenance import Provenance, compute_split_digest
from udcsit_datasets.format.schema import build_arrow_schema, describe_features, get_split_schemas
from udcsit_datasets.io.files import flush_to_disk
from udcsit_datasets.io.shards import remove_file_unless_locked

from .atomic_switch import switch_files
from .card import DATASHEET_FILENAME, read_template, render_card
from .previews import FRAME_COLUMNS
from .reader import StoredShard
from .workspace import SHARD_DIRECTORIES, Workspace
from .writer import ShardWriter

_SHARD_FILENAME_PATTERN = re.compile(r"(pairs|train|validation|test)-[0-9a-f]{16}\.arrow")


def stage_split_metadata(workspace: Workspace, split: str, shards: list[StoredShard]) -> Split:
    """Stage a split's `annotations` and `preview` shards, and return its manifest record."""
    schema = shards[0].schema
    return Split(
        shape=schema.shape,
        dtype=schema.dtype,
        has_gt=schema.has_gt,
        has_mask=schema.has_mask,
        compact=schema.compact,
        # The tables cannot be concatenated: map columns have another type if read before `datasets` was imported.
        content=compute_split_digest(*(stored_shard.metadata_table for stored_shard in shards)),
        shards=[stored_shard.shard for stored_shard in shards],
        annotations=_stage_config_shard(workspace, split, shards, ANNOTATIONS_CONFIG),
        preview=_stage_config_shard(workspace, split, shards, PREVIEW_CONFIG),
    )


def _stage_config_shard(workspace: Workspace, split: str, shards: list[StoredShard], config: str) -> Shard:
    """Write the columns of `config` from the metadata tables of `shards` to one staged shard."""
    config_schema = build_arrow_schema(shards[0].schema, config)
    with ShardWriter(workspace.scratch_directory, config_schema) as writer:
        for stored_shard in shards:
            # `take` copies, so the bytes do not depend on the table that the rows were sliced from.
            row_indices = list(range(stored_shard.shard.rows))
            table = stored_shard.metadata_table.select(config_schema.names).take(row_indices)
            arrays = []
            for column in config_schema.names:
                array = table[column].combine_chunks()
                if isinstance(array, pa.ExtensionArray):
                    array = array.storage
                arrays.append(_to_image_array(array) if column in FRAME_COLUMNS else array)
            writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=config_schema))
        return writer.finalize_shard(workspace.staging_directory, f"{config}/{split}")


def _to_image_array(jpegs: pa.Array) -> pa.Array:
    """Convert JPEG bytes to the storage type of `datasets.Image`."""
    paths = pa.nulls(len(jpegs), pa.string())
    return pa.StructArray.from_arrays([jpegs, paths], ["bytes", "path"], mask=jpegs.is_null())


def render_metadata_files(
    directory: Path, manifest: Manifest, tag: str | None = None, **card_context: object
) -> dict[str, str]:
    """Render every file of a dataset except its shards, by relative path. The manifest is the last item."""
    files: dict[str, str] = {}
    for split, schema in get_split_schemas(manifest).items():
        shards = manifest.splits[split].shards
        state = {
            "_data_files": [{"filename": Path(shard.path).name} for shard in shards],
            "_fingerprint": compute_dataset_fingerprint(*(shard.sha256 for shard in shards)),
            "_format_columns": None,
            "_format_kwargs": {"dtype": None},
            "_format_type": "numpy",
            "_output_all_columns": False,
            "_split": split,
        }
        dataset_info = {
            "description": str(Provenance.from_manifest(manifest)),
            "license": manifest.license,
            "features": describe_features(schema),
        }
        files[f"{split}/{STATE_FILENAME}"] = json.dumps(state, indent=1)
        files[f"{split}/{INFO_FILENAME}"] = json.dumps(dataset_info, indent=1)
    return files | {
        DATASET_DICT_FILENAME: json.dumps({"splits": list(manifest.splits)}),
        DATASHEET_FILENAME: read_template(DATASHEET_FILENAME),
        CARD_FILENAME: render_card(directory, manifest, tag, **card_context),
        MANIFEST_FILENAME: manifest.to_json(),
    }


def is_managed_file(relative_path: str) -> bool:
    """Return whether a path in a dataset has the name of a shard, or of a split's metadata file."""
    subdirectory, _, filename = relative_path.partition("/")
    if subdirectory not in SHARD_DIRECTORIES:
        return False
    return filename in (STATE_FILENAME, INFO_FILENAME) or bool(_SHARD_FILENAME_PATTERN.fullmatch(filename))


def commit_revision(workspace: Workspace, manifest: Manifest) -> None:
    """Make `manifest` the dataset's current revision. Once this returns, the change survives a power failure."""
    directory = workspace.directory
    staged_paths = [
        shard.path for shard in manifest.iterate_shards() if (workspace.staging_directory / shard.path).exists()
    ]
    for path in staged_paths:
        (directory / path).parent.mkdir(exist_ok=True)
        (workspace.staging_directory / path).replace(directory / path)
    for subdirectory in {(directory / path).parent for path in staged_paths}:
        flush_to_disk(subdirectory)
    flush_to_disk(directory)
    with suppress(PermissionError):
        flush_to_disk(directory.parent)

    metadata_files = render_metadata_files(directory, manifest)
    switch_files(directory, metadata_files, entry_point=DATASET_DICT_FILENAME)
    current_paths = {shard.path for shard in manifest.iterate_shards()} | set(metadata_files)
    _remove_outdated_files(directory, current_paths)
    workspace.record_verified_shards(manifest.iterate_shards())


def _remove_outdated_files(directory: Path, current_paths: set[str]) -> None:
    """Remove the managed files that are not in `current_paths`. A shard that a reader has open awaits a later build."""
    for name in SHARD_DIRECTORIES:
        subdirectory = directory / name
        if not subdirectory.is_dir():
            continue
        for path in subdirectory.iterdir():
            relative_path = f"{name}/{path.name}"
            if is_managed_file(relative_path) and relative_path not in current_paths:
                remove_file_unless_locked(path)
        if not subdirectory.is_symlink() and not any(subdirectory.iterdir()):
            subdirectory.rmdir()
