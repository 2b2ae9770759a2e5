"""The source pairs of a twin, whose inputs are simulated from a dataset's GT frames or from HDR scenes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.manifest import Credit, Shard
from udcsit_datasets.image.display import DisplayModel
from udcsit_datasets.io.revisions import is_dataset, locate_revision
from udcsit_datasets.io.shards import map_shard

from ..simulation.display import CalibratedDisplay, Display, Kernel
from ..sources.model import MASK_ENCODING, Frame, FrameHeader, FrameReader, SourceFile, SourcePair, compute_file_hash
from ..sources.readers.hdr import create_hdr_readers
from ..sources.readers.images import ImageReader
from ..sources.readers.npy import NpyReader
from ..sources.tables.annotations import AnnotationRecord
from ..storage.reader import open_source_dataset, read_row
from .pair import read_dataset_state


def create_simulator_credit(name: str, license: str = "") -> Credit:
    """Create the credit for frames that this package simulates."""
    return Credit(name=name, authors="udcsit-datasets", license=license, rehostable=True, simulated=True)


def read_kernel(path: Path) -> Kernel:
    """Read a PSF or a display pixel pattern from a `.npy` file or an image."""
    if not path.is_file():
        raise UdcsitError(f"{path}: no such file")
    source_file = SourceFile.from_path(path)
    reader = NpyReader(source_file, "float32") if source_file.suffix == ".npy" else ImageReader(source_file)
    return Kernel(source_file.name, compute_file_hash(source_file), reader.read_frame().pixels.astype(np.float32))


def read_calibrated_display(path: Path) -> CalibratedDisplay:
    """Read a file from `udcsit calibrate`."""
    display_model = DisplayModel.from_file(path)
    return CalibratedDisplay(path.name, compute_file_hash(SourceFile.from_path(path)), display_model)


def create_twin_pairs(source: Path, display: Display | CalibratedDisplay, seed: int) -> list[SourcePair]:
    """Create a source pair for each GT in `source`, a dataset or a directory of HDR scenes.

    An input is simulated when it is read. Its noise depends only on `seed` and on the pair's split and id.
    """
    if is_dataset(source):
        gt_pairs = list(_iterate_stored_gt_pairs(source))
    else:
        gt_pairs = [
            SourcePair(reader.source_file.stem, "train", reader, reader) for reader in create_hdr_readers(source)
        ]
    if not gt_pairs:
        raise UdcsitError(f"{source}: it has no GT to simulate inputs from; pass a dataset that has GT frames")
    credit = create_simulator_credit(f"Simulated inputs ({display.model} model)")
    parameters = _serialize_simulation(display, seed)
    twin_pairs = []
    for pair in gt_pairs:
        pair_seed = int(compute_digest(pair.split, pair.id), 16)
        lq = SimulatedInputReader(pair.lq, display, (seed, pair_seed))
        twin_pairs.append(replace(pair, lq=lq, is_aligned=True, credits=(*pair.credits, credit), simulation=parameters))
    return twin_pairs


def _serialize_simulation(display: Display | CalibratedDisplay, seed: int) -> dict[str, Any]:
    """Return the simulation parameters as the manifest stores them. A kernel becomes its file's stem and hash."""
    if isinstance(display, CalibratedDisplay):
        name = Path(display.name).stem
        return {"model": display.model, "display": name, "kernel_hash": display.content_hash, "seed": seed}
    parameters = vars(display) | {"seed": seed}
    if display.flares is not None:
        parameters["flares"] = ",".join(display.flares)
    for name, value in vars(display).items():
        if isinstance(value, Kernel):
            parameters[name] = Path(value.name).stem
            parameters["kernel_hash"] = value.content_hash
    return parameters


def _iterate_stored_gt_pairs(path: Path) -> Iterator[SourcePair]:
    """Yield a source pair for each stored pair that has a GT, with that GT as its input too."""
    revision = locate_revision(path)
    directory = revision.fetch_shards(revision.manifest.iterate_shards())
    for pair in read_dataset_state(open_source_dataset(revision)).pairs:
        row = pair.row
        if not row or not row.shard.schema.has_gt:
            continue
        schema = row.shard.schema
        content_hash = compute_digest("twin", row.content_hash)
        source_file = SourceFile(
            f"{path}: pair {pair.id}", (pair.id,), directory, row.key, str(directory), content_hash
        )
        gt = StoredFrameReader(source_file, row.shard.shard, row.index, "gt", FrameHeader(schema.shape, schema.dtype))
        mask = replace(gt, column="mask") if schema.has_mask else None
        annotation = AnnotationRecord(pair.id, {"split": pair.split, **pair.labels})
        yield SourcePair(pair.id, pair.split, gt, gt, mask, credits=pair.origin.credits, annotation=annotation)


@dataclass(frozen=True)
class SimulatedInputReader:
    """A `FrameReader` that simulates an input by passing the frame in `gt` through `display`."""

    gt: FrameReader
    display: Display | CalibratedDisplay
    seed: tuple[int, int]

    @property
    def source_file(self) -> SourceFile:
        """The source file of `gt`."""
        return self.gt.source_file

    def read_header(self) -> FrameHeader:
        """Return the header of `gt`, whose shape and dtype the input has too."""
        return self.gt.read_header()

    def read_frame(self) -> Frame:
        """Read the GT, and return the simulated input in the same encoding."""
        raw_values, encoding = self.gt.read_frame()
        lq = self.display.simulate_input(encoding.to_linear(raw_values), encoding, np.random.default_rng(self.seed))
        return Frame(encoding.from_linear(lq, raw_values.dtype), encoding)


@dataclass(frozen=True)
class StoredFrameReader:
    """A `FrameReader` for the "gt" or "mask" column of a stored row. Its source path is the dataset's directory."""

    source_file: SourceFile
    shard: Shard
    row_index: int
    column: str
    stored_header: FrameHeader

    def read_header(self) -> FrameHeader:
        """Return the shape and dtype of the split's frames."""
        return self.stored_header

    def read_frame(self) -> Frame:
        """Read the frame from its shard."""
        directory = self.source_file.path
        table = _map_cached_shard(directory, self.shard)
        values, encoding = read_row(table, self.row_index, directory / self.shard.path)
        if self.column == "mask":
            return Frame(values["mask"][None], MASK_ENCODING)
        return Frame(values["gt"], encoding)


@lru_cache(maxsize=4)
def _map_cached_shard(directory: Path, shard: Shard) -> pa.Table:
    return map_shard(directory, shard, lock=False)
