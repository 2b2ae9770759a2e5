"""A udcsit dataset that `save_to_disk` wrote, perhaps after `map`, `filter` or `train_test_split`, as a source.

Such a dataset has no manifest, so the credits of each row come from the provenance in the dataset's description.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.encoding import REQUIRED_ENCODING_COLUMNS
from udcsit_datasets.format.manifest import (
    DATASET_DICT_FILENAME,
    INFO_FILENAME,
    STATE_FILENAME,
    UNKNOWN_LICENSE,
    AnnotationValue,
    Credit,
)
from udcsit_datasets.format.provenance import (
    Provenance,
    collect_credits,
    collect_subsets,
    compute_pair_keys,
    compute_split_digest,
)
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.format.schema import PIXEL_COLUMNS
from udcsit_datasets.io.integrity import compute_pixel_hash, validate_frame_metadata
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.labels import LABELS, UNKNOWN_INDEX

from .model import MASK_ENCODING, Frame, FrameHeader, SourceFile, SourcePair, validate_frame_shape
from .names import SPLIT_NAMES, normalize_word
from .readers.npy import convert_planes
from .tables.annotations import AnnotationRecord

_NON_NULL_COLUMNS = ("id", "lq", "pixel_hash", "black_level", "white_level")
_REQUIRED_COLUMNS = tuple(dict.fromkeys((*_NON_NULL_COLUMNS, *LABELS, *REQUIRED_ENCODING_COLUMNS)))
_UNVERIFIED_CREDIT_NAME = "Pairs of unverified origin"

type Credits = tuple[Credit, ...]


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `directory` has the files that `save_to_disk` writes."""
    has_metadata = (directory / DATASET_DICT_FILENAME).is_file() or (directory / STATE_FILENAME).is_file()
    return has_metadata and any(directory.rglob("*.arrow"))


def read_saved_dataset(directory: Path) -> list[SourcePair]:
    """Return a source pair for each row of a saved `Dataset` or `DatasetDict`. Unknown columns are ignored."""
    is_dataset_dict = not (directory / STATE_FILENAME).exists()
    split_directories = (
        sorted(path.parent for path in directory.glob(f"*/{STATE_FILENAME}")) if is_dataset_dict else [directory]
    )
    try:
        splits = [_read_saved_split(split_directory, is_dataset_dict) for split_directory in split_directories]
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise UdcsitError(
            f"{directory}: its metadata is not in the format of `save_to_disk` ({error!r}); save the dataset again"
        ) from None
    # After `train_test_split`, only all the saved splits together equal a split of the original dataset.
    total_digest = compute_split_digest(*(pairs.table for split in splits for pairs in split.tables.values()))
    return [pair for split in splits for pair in _iterate_source_pairs(split, total_digest, str(directory))]


@dataclass(frozen=True)
class _SavedSplit:
    """One saved `Dataset`.

    Attributes:
        name: "train", "validation" or "test", or None if the dataset names none of them.
        provenances: The provenances in its description.
        tables: The rows of each of its Arrow files.
    """

    name: str | None
    provenances: Sequence[Provenance]
    tables: Mapping[SourceFile, PairTable]


def _read_saved_split(directory: Path, is_in_dataset_dict: bool) -> _SavedSplit:
    state = json.loads((directory / STATE_FILENAME).read_bytes())
    dataset_info = json.loads((directory / INFO_FILENAME).read_bytes())
    split = SPLIT_NAMES.get(normalize_word(directory.name))
    if not split:
        if is_in_dataset_dict:
            raise UdcsitError(
                f"{directory}: the split name {directory.name!r} is not valid; rename it to train, validation or test"
            )
        split = SPLIT_NAMES.get(state["_split"])
    try:
        provenances = Provenance.parse_description(dataset_info.get("description"))
    except UdcsitError as error:
        raise UdcsitError(f"{directory / INFO_FILENAME}: {error}") from None
    arrow_files = [SourceFile.from_path(directory / data_file["filename"]) for data_file in state["_data_files"]]
    return _SavedSplit(split, provenances, {arrow_file: _open_arrow_file(arrow_file) for arrow_file in arrow_files})


@lru_cache(maxsize=8)
def _open_arrow_file(arrow_file: SourceFile) -> PairTable:
    """Memory-map an Arrow file, and validate that it has the columns of a udcsit dataset."""
    try:
        table = pa.ipc.open_stream(pa.memory_map(str(arrow_file.path))).read_all()
        missing_columns = [column for column in _REQUIRED_COLUMNS if column not in table.column_names]
        if missing_columns:
            raise UdcsitError(f"it lacks the columns {', '.join(missing_columns)}; save the dataset again with them")
        null_columns = [column for column in _NON_NULL_COLUMNS if table[column].null_count]
        if null_columns:
            raise UdcsitError(f"it has nulls in the columns {', '.join(null_columns)}; remove those rows")
        pairs = PairTable(table)
        if len(pairs):
            validate_frame_metadata(pairs)
    except (pa.ArrowException, OSError, UdcsitError) as error:
        raise arrow_file.make_error(str(error)) from None
    return pairs


def _iterate_source_pairs(split: _SavedSplit, total_digest: str, source: str) -> Iterator[SourcePair]:
    """Yield a source pair for each row. `total_digest` is the content digest of all the saved splits together."""
    split_digest = compute_split_digest(*(pairs.table for pairs in split.tables.values()))
    resolver = _CreditResolver(split.provenances, {split_digest, total_digest})
    subsets = tuple(collect_subsets(split.provenances))
    for arrow_file, pairs in split.tables.items():
        for row, credits in enumerate(resolver.resolve_rows(pairs.table)):
            lq, gt, mask = (_find_saved_frame(arrow_file, row, column) for column in ("lq", "gt", "mask"))
            assert lq
            yield SourcePair(
                pairs.ids[row],
                split.name,
                lq,
                gt,
                mask,
                is_aligned=True,
                credits=credits,
                annotation=_build_annotation_record(pairs, row, split.name),
                source=source,
                index=row,
                subsets=subsets,
            )


def _build_annotation_record(pairs: PairTable, row: int, split: str | None) -> AnnotationRecord:
    """Return a record with the row's labels, split and scene, as far as they are known."""
    values: dict[str, AnnotationValue] = {
        label: int(indices[row]) for label, indices in pairs.labels.items() if indices[row] != UNKNOWN_INDEX
    }
    if split:
        values["split"] = split
    if scene := pairs.scenes[row]:
        values[SCENE_COLUMN] = scene
    return AnnotationRecord(pairs.ids[row], values)


@dataclass(frozen=True)
class _SavedFrame:
    """The frame in one row and column of an Arrow file."""

    source_file: SourceFile
    row: int
    column: str

    def read_header(self) -> FrameHeader:
        """Return the frame's shape, and the dtype in which it is stored."""
        planes = self._get_planes()
        if planes.dtype.kind == "f":
            dtype = "float32"
        elif planes.dtype == np.uint8:
            dtype = "uint8"
        else:
            dtype = "uint16"
        return FrameHeader(validate_frame_shape(self.source_file, planes.shape), dtype)

    def read_frame(self) -> Frame:
        """Verify the row against its `compute_pixel_hash`, and return the frame."""
        pairs = _open_arrow_file(self.source_file)
        modified_rows = _find_modified_rows(self.source_file)
        if self.row in modified_rows:
            raise self.source_file.make_error(
                f"the frames of {format_truncated_list(pairs.ids[row] for row in modified_rows)} do not match their "
                "pixel_hash. "
                "A `map` has changed them, a frame column was removed, or the file is corrupt, so the levels and the "
                "Bayer pattern may not apply. Save the unmodified dataset, or write the new frames as .npy files and "
                "build those with --white-level, --black-level and --planes"
            )
        encoding = MASK_ENCODING if self.column == "mask" else pairs.encodings[self.row]
        return Frame(self.read_unverified_pixels(), encoding)

    def read_unverified_pixels(self) -> np.ndarray:
        """Return the (C, H, W) raw values in the stored dtype."""
        return convert_planes(self.source_file, np.asarray(self._get_planes()), self.read_header().dtype)

    def _get_planes(self) -> np.ndarray:
        values = _open_arrow_file(self.source_file).get_column(self.column)[self.row]
        return values[None] if self.column == "mask" else values


def _find_saved_frame(arrow_file: SourceFile, row: int, column: str) -> _SavedFrame | None:
    """Return None if the file lacks `column`, or the row's value is null."""
    pairs = _open_arrow_file(arrow_file)
    if column not in pairs.table.column_names or pairs.get_column(column)[row] is None:
        return None
    return _SavedFrame(arrow_file, row, column)


@cache
def _find_modified_rows(arrow_file: SourceFile) -> list[int]:
    """Return the indices of the rows whose frames do not have the hash that the builder recorded."""
    recorded_hashes = _open_arrow_file(arrow_file).table["pixel_hash"].to_pylist()
    return [row for row, expected in enumerate(recorded_hashes) if _hash_saved_row(arrow_file, row) != expected]


def _hash_saved_row(arrow_file: SourceFile, row: int) -> str | None:
    """Compute a row's `compute_pixel_hash`, or return None if a frame cannot be converted to a stored dtype.

    The check in `udcsit_datasets.io.integrity` would reject valid saved rows, for two reasons. A `map` can change the
    dtype without changing the values, and after `concatenate_datasets` only some rows may have a GT or a mask.
    """
    saved_frames = filter(None, (_find_saved_frame(arrow_file, row, column) for column in PIXEL_COLUMNS))
    try:
        frames = {frame.column: np.ascontiguousarray(frame.read_unverified_pixels()) for frame in saved_frames}
    except UdcsitError:
        return None
    if "mask" in frames:
        frames["mask"] = frames["mask"][0]
    return compute_pixel_hash(frames)


def is_unverified(credit: Credit) -> bool:
    """Return whether `credit` only names the possible authors of a row that no provenance identifies."""
    return credit.name == _UNVERIFIED_CREDIT_NAME


class _CreditResolver:
    """The credits of the rows of one saved split.

    A description does not cover every row: `concatenate_datasets` also accepts rows that have no provenance. So a row
    gets a licence only if a provenance lists its key, or identifies the entire split by its digest.

    Args:
        provenances: The provenances in the split's description.
        split_digests: The content digests of the row sets that include this split.
    """

    def __init__(self, provenances: Sequence[Provenance], split_digests: Collection[str]) -> None:
        # Each value is an ordered set.
        self._candidates: dict[str, dict[Credits, None]] = defaultdict(dict)
        for provenance in provenances:
            for group in provenance.credit_groups:
                for pair_key in group.pair_keys.split():
                    self._candidates[pair_key][group.credits] = None
        self._unlisted_credits = _resolve_unlisted_credits(provenances, split_digests)

    def resolve_rows(self, table: pa.Table) -> list[Credits]:
        """Return the credits of each row of `table`."""
        return [self._resolve_key(pair_key) for pair_key in compute_pair_keys(table)]

    def _resolve_key(self, pair_key: str) -> Credits:
        candidates = list(self._candidates.get(pair_key, [self._unlisted_credits]))
        if len(candidates) == 1:
            return candidates[0]
        return _merge_as_unverified(credit for credits in candidates for credit in credits)


def _resolve_unlisted_credits(provenances: Sequence[Provenance], split_digests: Collection[str]) -> Credits:
    """Return the credits of the rows whose key no provenance lists, as in a provenance without `credit_groups`."""
    matching_provenances = [
        provenance
        for provenance in provenances
        if any(content_digest in split_digests for content_digest in provenance.contents.values())
    ]
    credits = collect_credits(matching_provenances or provenances)
    # A dataset with any unlicensed pair lists a credit whose licence is "unknown". So if the only licence is another,
    # every pair has it.
    licenses = [credit.license for credit in credits if credit.license]
    has_uniform_license = len(licenses) == 1 and licenses != [UNKNOWN_LICENSE]
    if len(matching_provenances) == 1 and has_uniform_license:
        return credits
    return _merge_as_unverified(credits)


def _merge_as_unverified(candidates: Iterable[Credit]) -> Credits:
    """Return one credit that keeps the authors and restrictions of all `candidates`, and grants no licence."""
    credits = list(candidates)
    if not credits:
        return ()
    authors = "; ".join(dict.fromkeys(credit.authors for credit in credits))
    unverified_credit = Credit(
        name=_UNVERIFIED_CREDIT_NAME,
        authors=f"possibly {authors}",
        license="",
        rehostable=all(credit.rehostable for credit in credits),
        simulated=any(credit.simulated for credit in credits),
    )
    return (unverified_credit,)
