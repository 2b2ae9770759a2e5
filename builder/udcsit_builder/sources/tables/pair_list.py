"""Pair lists: tables that name each pair's two files, which a camera numbers independently."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from udcsit_datasets.format.ids import normalize_filename

from ..model import SourceFile, SourcePair
from ..names import GT_NAMES, LQ_NAMES
from ..readers import dispatch, images
from .annotations import ANNOTATION_COLUMN_ALIASES, parse_record
from .reader import TableRow, normalize_id, parse_integer, read_rows

_COLUMN_ALIASES = {
    **ANNOTATION_COLUMN_ALIASES,
    "gt": [name + suffix for name in GT_NAMES for suffix in ("", "file", "path")],
    "lq": [name + suffix for name in LQ_NAMES for suffix in ("", "file", "path")],
}
_EXPECTED_HEADER = "the columns GT and input. Pass an annotation file with --annotations"


def is_in_table_directory(file: SourceFile, table: SourceFile) -> bool:
    """Return whether `file` is in the directory of `table` or in one of its subdirectories."""
    table_directory = table.name.removesuffix(table.parts[-1])
    return file.name.startswith(table_directory)


def read_pair_list(table: SourceFile, files: Iterable[SourceFile]) -> list[SourcePair]:
    """Return the pairs that `table` lists.

    A field holds a path relative to the table, or enough trailing path components to identify one of `files`.
    """
    rows = read_rows(table.path, table.name, _COLUMN_ALIASES, {"gt", "lq"}.issubset, _EXPECTED_HEADER)
    files_by_stem = defaultdict(list)
    for file in files:
        if file.suffix in dispatch.FRAME_SUFFIXES:
            files_by_stem[normalize_id(file.stem)].append(file)

    pairs = []
    for row in rows:
        lq = _resolve_file(table, row, "lq", files_by_stem)
        gt = _resolve_file(table, row, "gt", files_by_stem) if row.fields["gt"] else None
        if gt and gt.stat_fingerprint == lq.stat_fingerprint:
            raise row.make_error(f"it gives the same file as GT and as input: {lq.name}")
        pair_id = _parse_pair_id(row, lq.stem)
        pair = SourcePair(
            id=pair_id,
            split=None,
            lq=dispatch.create_frame_reader(lq),
            gt=dispatch.create_frame_reader(gt) if gt else None,
            annotation=parse_record(row, pair_id),
        )
        pairs.append(pair)
    return pairs


def _resolve_file(
    table: SourceFile, row: TableRow, column: str, files_by_stem: Mapping[str, Sequence[SourceFile]]
) -> SourceFile:
    """Return the one file that the field in `column` refers to."""
    reference = row.fields[column].replace("\\", "/")
    if not reference.strip("./"):
        raise row.make_error("it names no input file")
    path = table.path.parent / reference
    if path.is_file() and path.suffix.lower() in dispatch.FRAME_SUFFIXES:
        return SourceFile.from_path(path)

    candidates = _match_trailing_components(reference, files_by_stem)
    if not candidates:
        raise row.make_error(f"no file is named {reference!r}")
    # Prefer files under the table's directory, and then raw files to their sidecar images.
    if local_files := [file for file in candidates if is_in_table_directory(file, table)]:
        candidates = local_files
    if raw_files := [file for file in candidates if file.suffix not in images.IMAGE_SUFFIXES]:
        candidates = raw_files
    if len(candidates) > 1:
        raise row.make_error(f"{len(candidates)} files are named {reference!r}; add the directory or the suffix")
    return candidates[0]


def _match_trailing_components(reference: str, files_by_stem: Mapping[str, Sequence[SourceFile]]) -> list[SourceFile]:
    """Return the files whose path ends with `reference`, in which the suffix is optional."""
    *directory_names, filename = [normalize_filename(part) for part in reference.split("/") if part != "."]
    has_suffix = filename.endswith(dispatch.FRAME_SUFFIXES)
    stem = Path(filename).stem if has_suffix else filename
    matches = files_by_stem.get(normalize_id(stem), ())
    if has_suffix:
        suffix = Path(filename).suffix
        matches = [file for file in matches if file.suffix == suffix]
    if directory_names:
        matches = [file for file in matches if file.casefolded_directory[-len(directory_names) :] == directory_names]
    return list(matches)


def _parse_pair_id(row: TableRow, default_id: str) -> str:
    pair_id = row.fields.get("id") or default_id
    if re.search(r"[/\\]|^\.", pair_id):
        raise row.make_error(f"the id {pair_id!r} is not a valid file name; remove its slashes and any leading dot")
    if re.search(r"[.,]0+$", pair_id) and parse_integer(pair_id) is not None:
        return normalize_id(pair_id)  # a spreadsheet wrote 317 as 317.0
    return pair_id
