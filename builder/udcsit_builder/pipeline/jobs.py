"""The jobs that produce a row, by copying it from a shard or by building it from a pair's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.manifest import Shard
from udcsit_datasets.format.schema import SplitSchema

from ..alignment.crop import Size, compute_crop_size
from ..sources.model import FrameHeader, SourcePair, map_collecting_errors
from ..sources.readers.dispatch import apply_read_options
from ..storage.reader import StoredRow
from .pair import Origin, PlannedPair, Shift
from .settings import Settings


@dataclass(frozen=True)
class CopyRowJob:
    """A job that copies row `index` of an existing shard."""

    directory: Path
    """The directory that `shard.path` is relative to."""
    shard: Shard
    index: int
    has_current_maps: bool
    """If not, the maps and the contrast are recomputed from the row's pixels."""

    @classmethod
    def from_row(cls, row: StoredRow) -> Self:
        """Create the job that copies `row`."""
        return cls(row.shard.directory, row.shard.shard, row.index, row.shard.has_current_maps)


@dataclass(frozen=True)
class BuildRowJob:
    """A job that builds a row from a pair's files."""

    source_pair: SourcePair
    settings: Settings
    header: FrameHeader
    shift: Shift
    """The annotated shift."""
    is_rotated: bool = False
    """Whether the frames are rotated by 90°, so that portrait and landscape pairs have one shape."""

    @property
    def input_name(self) -> str:
        """The name of the input file, for messages."""
        return self.source_pair.lq.source_file.name

    @property
    def requires_alignment(self) -> bool:
        """Whether an alignment failure excludes the pair."""
        is_prealigned = self.source_pair.is_aligned and self.settings.is_automatic
        return bool(self.source_pair.gt) and self.settings.align != "none" and not is_prealigned

    @property
    def applies_measured_shift(self) -> bool:
        """Whether the input's crop window is moved by the measured shift."""
        return self.requires_alignment and (self.settings.needs_shifts or not self.settings.is_automatic)

    @property
    def uncropped_size(self) -> Size:
        """The (height, width) of the frames after any rotation, and before cropping."""
        _, height, width = self.header.shape
        return (width, height) if self.is_rotated else (height, width)

    @cached_property
    def schema(self) -> SplitSchema:
        """The schema of the row. Reading it raises UdcsitError if the crop does not fit into the frames."""
        size = self.uncropped_size
        if self.applies_measured_shift or self.settings.crop:
            max_shift = self.settings.max_shift if self.applies_measured_shift else 0
            try:
                size = compute_crop_size(size, max_shift, self.settings.crop)
            except UdcsitError as error:
                raise self.source_pair.lq.source_file.make_error(str(error)) from None
        channel_count = self.header.shape[0]
        return SplitSchema(
            (channel_count, *size), self.header.dtype, bool(self.source_pair.gt), bool(self.source_pair.mask)
        )


@dataclass(frozen=True)
class RowJob:
    """One row of a planned shard: its id, its labels, and the operation that produces its other values."""

    id: str
    labels: Mapping[str, Any]
    key: str
    """Equal for jobs whose rows differ only in their labels."""
    operation: CopyRowJob | BuildRowJob


def compute_job_key(pair: PlannedPair) -> str:
    """Return the key of the job that builds `pair` from its files."""
    assert pair.source
    stat_fingerprints = [file.stat_fingerprint for file in pair.source.source_files]
    return compute_digest(pair.id, stat_fingerprints, pair.source.index, pair.origin.row_parameters, pair.shift)


def create_build_job(source_pair: SourcePair, origin: Origin, shift: Shift) -> BuildRowJob:
    """Read the headers of the files, and return the job. Raise UdcsitError if a header is invalid or inconsistent."""
    source_pair = apply_read_options(source_pair, origin.settings, origin.is_official)
    input_file = source_pair.lq.source_file
    headers = map_collecting_errors(lambda file: file.read_header(), source_pair.frame_readers)
    input_header = headers[0]
    if source_pair.gt and headers[1] != input_header:
        gt_header = headers[1]
        raise input_file.make_error(
            f"its shape is {input_header.shape} ({input_header.dtype}), "
            f"and that of {source_pair.gt.source_file.name} is {gt_header.shape} ({gt_header.dtype})"
        )
    if source_pair.mask and headers[-1].shape[1:] != input_header.shape[1:]:
        raise source_pair.mask.source_file.make_error(f"its size differs from that of {input_file.name}")
    return BuildRowJob(source_pair, origin.settings, input_header, shift)
