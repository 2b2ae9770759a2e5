"""The metadata file of an exported split, which holds the encodings and credits that the official layout cannot."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import pydantic

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import get_file_stem, normalize_filename
from udcsit_datasets.format.manifest import Credit, SplitName, Subset

from .model import MASK_ENCODING, SourceFile, SourcePair
from .readers.npy import NpyReader

EXPORT_METADATA_FILENAME = "udcsit-export.json"
EXPORT_DIRECTORIES = {"lq": "input", "gt": "GT", "mask": "mask"}
"""The name of the directory that contains the frames of each column."""


class ExportGroup(pydantic.BaseModel):
    """The exported pairs that have the same credits and encoding."""

    credits: list[Credit]
    encoding: Encoding
    ids: list[str]


class ExportMetadata(pydantic.BaseModel):
    """The content of an exported split's metadata file."""

    split: SplitName
    dtype: Literal["uint8", "uint16", "float32"]
    groups: list[ExportGroup]
    subsets: list[Subset] = []


def find_exported_pairs(files: Sequence[SourceFile]) -> list[SourcePair]:
    """Return the pairs that the metadata files among `files` list, except those whose input file is missing."""
    metadata_files = [file for file in files if file.parts[-1] == EXPORT_METADATA_FILENAME]
    if not metadata_files:
        return []
    files_by_path = {_normalize_path(file.parts): file for file in files}
    return [pair for metadata_file in metadata_files for pair in _iterate_pairs(metadata_file, files_by_path)]


def _iterate_pairs(
    metadata_file: SourceFile, files_by_path: Mapping[tuple[str, ...], SourceFile]
) -> Iterator[SourcePair]:
    def find_frame_file(pair_id: str, column: str) -> SourceFile | None:
        parts = (*metadata_file.directory, EXPORT_DIRECTORIES[column], f"{get_file_stem(pair_id)}.npy")
        return files_by_path.get(_normalize_path(parts))

    metadata = _read_metadata(metadata_file)
    for group in metadata.groups:
        for pair_id in group.ids:
            lq = find_frame_file(pair_id, "lq")
            if not lq:
                continue
            gt = find_frame_file(pair_id, "gt")
            mask = find_frame_file(pair_id, "mask")
            yield SourcePair(
                id=pair_id,
                split=metadata.split,
                lq=NpyReader(lq, metadata.dtype, group.encoding),
                gt=NpyReader(gt, metadata.dtype, group.encoding) if gt else None,
                mask=NpyReader(mask, "uint8", MASK_ENCODING) if mask else None,
                is_aligned=True,
                credits=tuple(group.credits),
                subsets=tuple(metadata.subsets),
            )


def _read_metadata(file: SourceFile) -> ExportMetadata:
    try:
        return ExportMetadata.model_validate_json(file.path.read_bytes())
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise file.make_error(f"it is corrupt ({cause}); export the dataset again") from None


def _normalize_path(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(normalize_filename, parts))
