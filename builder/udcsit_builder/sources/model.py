"""The types that describe a source to the pipeline: its files, their frames and the pairs that they form."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import compute_digest, get_natural_sort_key
from udcsit_datasets.format.manifest import Credit, Subset
from udcsit_datasets.format.schema import MAX_FRAME_VALUES
from udcsit_datasets.io.files import compute_stat_fingerprint
from udcsit_datasets.io.resources import allocate_pooled_array

from .tables.annotations import AnnotationRecord

MAX_REPORTED_ERRORS = 100
"""The maximum number of invalid files that one error message lists."""
MASK_ENCODING = Encoding.create_default(1, 1.0)
_FILE_CHANGED_MESSAGE = "it changed during the build; run the same command again"


@dataclass(frozen=True)
class SourceFile:
    """A file in a source directory or archive."""

    name: str
    """The path that messages show."""
    parts: tuple[str, ...]
    """The components of the path within the source, starting with the name of the source."""
    path: Path
    """The path to read. For an archive member, this is its spooled copy."""
    stat_fingerprint: str
    """A digest that changes whenever the content may have changed."""
    location: str = ""
    """The resolved path of the original, which is `ARCHIVE: MEMBER` for an archive member."""
    known_hash: str = ""
    """The content hash, if it was computed when the file was listed, as it is for an archive member."""
    known_shape: tuple[int, int, int] | None = None
    """The (C, H, W) shape, if it was recorded when the file was listed."""
    last_read_hash: str = field(default="", init=False, repr=False, compare=False)
    """The content hash from the last complete read through this object, so that hashing needs no second read."""

    @classmethod
    def from_path(cls, path: Path, parts: tuple[str, ...] | None = None, resolved_path: str = "") -> SourceFile:
        """Describe the file at `path`. Passing `resolved_path` avoids resolving it again."""
        location = resolved_path or str(path.resolve())
        return cls(str(path), parts or (path.name,), Path(location), compute_stat_fingerprint(path, location), location)

    @property
    def stem(self) -> str:
        """The file name without its last suffix."""
        return self.parts[-1].rpartition(".")[0]

    @property
    def suffix(self) -> str:
        """The last suffix of the file name, in lower case and with its dot."""
        return "." + self.parts[-1].rpartition(".")[2].lower()

    @property
    def directory(self) -> tuple[str, ...]:
        """The components of the parent directory's path within the source."""
        return self.parts[:-1]

    @property
    def casefolded_directory(self) -> list[str]:
        """The components of `directory`, for case-insensitive comparison."""
        return [part.casefold() for part in self.parts[:-1]]

    def read_bytes(self) -> np.ndarray:
        """Return the content as a uint8 array."""
        # Unpacking exhausts the generator, which records the hash.
        (content,) = self.read_chunks([self.path.stat().st_size])
        return content

    def read_chunks(self, sizes: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield consecutive chunks of the given `sizes`, and set `last_read_hash` if they cover the entire file.

        All chunks share one buffer, so each is valid only until the next is requested. The file is not memory-mapped,
        because truncating a mapped file would terminate the process.
        """
        buffer = allocate_pooled_array((max(sizes),), np.uint8)
        hasher = xxhash.xxh3_128()
        with self.path.open("rb") as stream:
            for size in sizes:
                chunk = buffer[:size]
                if stream.readinto(chunk.data) < size:
                    raise self.make_error(_FILE_CHANGED_MESSAGE)
                if not self.known_hash:
                    hasher.update(chunk.data)
                yield chunk
            if not self.known_hash and not stream.peek(1):
                # The class is frozen so that it is hashable, and this field is excluded from comparisons.
                object.__setattr__(self, "last_read_hash", hasher.hexdigest())

    def verify_unchanged(self) -> None:
        """Raise UdcsitError if the file was modified or removed since it was listed, unless it has a `known_hash`."""
        if self.known_hash:
            return
        if not self.path.exists() or compute_stat_fingerprint(self.path, self.location) != self.stat_fingerprint:
            raise self.make_error(_FILE_CHANGED_MESSAGE)

    def make_error(self, cause: str) -> UdcsitError:
        """Return an error whose message is the file's name followed by `cause`."""
        return UdcsitError(f"{self.name}: {cause}")


# A PSF or a MATLAB stack serves many pairs, and a worker process receives a new copy of its object with every task.
@lru_cache(maxsize=16)
def compute_file_hash(file: SourceFile) -> str:
    """Return the hash of the content of `file`, reading it only if no hash is recorded on it."""
    if recorded_hash := file.known_hash or file.last_read_hash:
        return recorded_hash
    with file.path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


class BadFilesError(UdcsitError):
    """An error with one message per invalid file in `args`, so that the user can fix all files at once."""

    def __str__(self) -> str:
        messages = sorted(set(self.args), key=get_natural_sort_key)
        if len(messages) == 1:
            return messages[0]
        lines = [f"{len(messages):,} files cannot be used:", *messages[:MAX_REPORTED_ERRORS]]
        if len(messages) > MAX_REPORTED_ERRORS:
            lines.append(f"and {len(messages) - MAX_REPORTED_ERRORS:,} more")
        return "\n  ".join(lines)


def map_collecting_errors[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to all `items`, and then raise one BadFilesError for all calls that raised UdcsitError."""
    results = []
    messages: list[str] = []
    for item in items:
        try:
            results.append(function(item))
        except UdcsitError as error:
            messages += error.args
    if messages:
        raise BadFilesError(*messages)
    return results


class FrameHeader(NamedTuple):
    """The (C, H, W) shape and the stored dtype of a frame."""

    shape: tuple[int, int, int]
    dtype: str


class Frame(NamedTuple):
    """A frame and its encoding, as `read_frame` returns them.

    Attributes:
        pixels: The raw values, with shape (C, H, W).
        encoding: The levels, Bayer cell and other metadata that are needed to interpret `pixels`.
    """

    pixels: np.ndarray
    encoding: Encoding


class FrameReader(Protocol):
    """A reader for one frame of a source file."""

    @property
    def source_file(self) -> SourceFile:
        """The file that contains the frame."""

    def read_header(self) -> FrameHeader:
        """Return the frame's shape and dtype, after all validation that does not need its pixels."""

    def read_frame(self) -> Frame:
        """Return the frame, with (C, H, W) values in the stored dtype."""


def validate_frame_shape(file: SourceFile, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return `shape` as (C, H, W), or raise UdcsitError if it is empty, negative or too large for a frame."""
    channels, height, width = shape
    if min(shape) < 1 or channels * height * width > MAX_FRAME_VALUES:
        raise file.make_error(
            f"it declares the shape {shape}, but a frame must have from 1 to {MAX_FRAME_VALUES:,} values"
        )
    return channels, height, width


@dataclass(frozen=True)
class SourcePair:
    """The files of one pair, and the metadata that its source provides."""

    id: str
    split: str | None
    """The split that its directory names, if any."""
    lq: FrameReader
    gt: FrameReader | None = None
    mask: FrameReader | None = None
    is_aligned: bool = False
    """Whether it belongs to a known dataset or an export, whose frames are stored unmodified."""
    credits: tuple[Credit, ...] = ()
    """The credits that the source provides. A user's own files have none."""
    annotation: AnnotationRecord | None = None
    """The annotations in the table row that lists the pair."""
    source: str = ""
    """The source argument in which the pair was found."""
    psf: SourceFile | None = None
    """The point spread function, if the input is computed from the GT."""
    index: int = 0
    """The index of the pair within files that contain several pairs."""
    subsets: tuple[Subset, ...] = ()
    """The subset descriptions of the export or saved dataset that contains the pair."""
    simulation: Mapping[str, Any] = field(default_factory=dict)
    """The simulation parameters, if the pair belongs to a twin."""

    @property
    def frame_readers(self) -> list[FrameReader]:
        """The readers of the input, the GT and the mask, in that order and without those that the pair lacks."""
        return [reader for reader in (self.lq, self.gt, self.mask) if reader]

    @property
    def source_files(self) -> list[SourceFile]:
        """The source files of the frames, followed by the PSF if there is one."""
        source_files = [reader.source_file for reader in self.frame_readers]
        if self.psf:
            source_files.append(self.psf)
        return source_files

    def compute_source_hash(self, file_hashes: Mapping[str, str]) -> str:
        """Return a digest of the files' content that is independent of their paths, or "" if a hash is unknown.

        `file_hashes` maps stat fingerprints to content hashes.
        """
        hashes = [file.known_hash or file_hashes.get(file.stat_fingerprint) for file in self.source_files]
        return compute_digest(hashes, self.index) if all(hashes) else ""
