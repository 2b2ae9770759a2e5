"""Single-pass extraction of an archive into its spool.

A split's GTs all precede its inputs, and the annotation file comes last, so no row can be written before the end of
the archive. Until then each frame is spooled in the workspace under its index in the archive. It is kept in its stored
form, which is at most half the size of the original, and is deleted once its row is written.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic
import xxhash

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.schema import MAX_FRAME_VALUES
from udcsit_datasets.io.files import compute_stat_fingerprint, open_atomic_writer, validate_free_space, write_file
from udcsit_datasets.io.progress import track_progress

from ...concurrency import map_on_threads
from ..directory import MAX_SOURCE_FILES, is_ignored_name, is_supported_path
from ..model import SourceFile
from ..names import split_path
from ..readers.npy import convert_planes, parse_planes
from ..tables.reader import MAX_TABLE_BYTES, TABLE_SUFFIXES
from .members import Member, open_members
from .slices import is_archive_name
from .spooled_frames import write_compact_frame

LISTING_FILENAME = "members.json"
_MAX_MEMBER_BYTES = 8 * MAX_FRAME_VALUES + 2**20
_MIN_BYTES_FOR_ESTIMATE = 64 * 2**20
"""The number of archive bytes to read before the final size of the spool is extrapolated."""


class MemberRecord(NamedTuple):
    """One element of a spool's listing, which is stored as a JSON array."""

    parts: tuple[str, ...]
    content_hash: str
    bayer_shape: tuple[int, int, int] | None
    """The (4, H, W) shape, if the member is an array of Bayer planes."""


_LISTING_ADAPTER = pydantic.TypeAdapter(list[MemberRecord])


class Archive:
    """An archive of one or more slices, and its spool directory under `spool_root`."""

    def __init__(self, slices: list[Path], spool_root: Path, show_progress: bool, is_compact: bool) -> None:
        self.spool_directory = spool_root / compute_digest(*map(compute_stat_fingerprint, slices))
        self._slices = slices
        self._resolved_path = slices[0].resolve()
        self._total_bytes = sum(path.stat().st_size for path in slices)
        self._show_progress = show_progress
        self._write_frame: Callable[..., None] = write_compact_frame if is_compact else np.save

    def list_files(self, can_defer: Callable[[SourceFile], bool]) -> list[SourceFile]:
        """Return the supported files, and extract them unless the spool already has a listing.

        Bayer arrays for which `can_defer` returns True are not spooled. If there was a listing, any frame may be
        missing from the spool.
        """
        listing_path = self.spool_directory / LISTING_FILENAME
        try:
            records = _LISTING_ADAPTER.validate_json(listing_path.read_bytes())
        except FileNotFoundError, ValueError:
            records = self.extract_files(can_defer=can_defer)
            write_file(listing_path, _LISTING_ADAPTER.dump_json(records))
        return [self._create_source_file(index, *record) for index, record in enumerate(records)]

    def extract_files(
        self,
        requested_paths: Collection[Path] | None = None,
        can_defer: Callable[[SourceFile], bool] = lambda file: False,
    ) -> list[MemberRecord]:
        """Read the archive, spool the files in `requested_paths` or all supported files, and return their records."""
        self.spool_directory.mkdir(parents=True, exist_ok=True)
        records = []
        bytes_read = 0
        bytes_spooled = 0

        def spool_member(item: tuple[SourceFile, np.ndarray]) -> tuple[MemberRecord, int]:
            file, content = item
            return self._spool_file(file, content, can_defer)

        with track_progress("Reading the archive", self._total_bytes, self._show_progress) as advance_progress:

            def record_progress(byte_count: int) -> None:
                nonlocal bytes_read
                bytes_read += byte_count
                advance_progress(byte_count)

            with open_members(self._slices, record_progress) as members:
                contents = self._read_members(members, requested_paths)
                for record, bytes_written in map_on_threads(spool_member, contents, workers=2):
                    records.append(record)
                    bytes_spooled += bytes_written
                    if requested_paths is None and bytes_read > _MIN_BYTES_FOR_ESTIMATE:
                        bytes_remaining = self._total_bytes - bytes_read
                        validate_free_space(self.spool_directory, bytes_spooled / bytes_read * bytes_remaining)
        return records

    def _create_source_file(
        self, index: int, parts: tuple[str, ...], content_hash: str = "", shape: tuple[int, int, int] | None = None
    ) -> SourceFile:
        member_path = "/".join(parts)
        return SourceFile(
            name=f"{self._slices[0]}: {member_path}",
            parts=parts,
            path=self.spool_directory / str(index),
            stat_fingerprint=compute_digest(self.spool_directory.name, index),
            location=f"{self._resolved_path}: {member_path}",
            known_hash=content_hash,
            known_shape=shape,
        )

    def _read_members(
        self, members: Iterator[Member], requested_paths: Collection[Path] | None
    ) -> Iterator[tuple[SourceFile, np.ndarray]]:
        """Validate all supported `members`, and yield the requested ones with their content."""
        file_count = 0
        nested_archive = None
        for member in members:
            parts = split_path(member.name)
            if not parts:
                continue
            if is_archive_name(parts[-1]) and not any(map(is_ignored_name, parts)):
                nested_archive = member.name
            if not is_supported_path(parts):
                continue
            file = self._create_source_file(file_count, parts)
            file_count += 1
            size = member.size
            if file.suffix in TABLE_SUFFIXES:
                size = min(size, MAX_TABLE_BYTES + 1)  # enough for the table reader to detect an oversized file
            if not member.is_regular_file:
                raise file.make_error(
                    "it is a link or a sparse file; extract the archive, and build from the directory"
                )
            if size > _MAX_MEMBER_BYTES or file_count > MAX_SOURCE_FILES:
                raise file.make_error(
                    f"an archive may have at most {MAX_SOURCE_FILES:,} files of {_MAX_MEMBER_BYTES // 2**30} GB each"
                )
            if requested_paths is None or file.path in requested_paths:
                yield file, member.read_bytes(size)
        if nested_archive and file_count == 0:
            raise UdcsitError(f"{self._slices[0]}: it holds another archive, {nested_archive}; extract it first")

    def _spool_file(
        self, file: SourceFile, content: np.ndarray, can_defer: Callable[[SourceFile], bool]
    ) -> tuple[MemberRecord, int]:
        """Write `file` to the spool unless it is deferred. Return its record and the number of bytes written."""
        planes = _parse_bayer_planes(file, content)
        content_hash = xxhash.xxh3_128_hexdigest(content.data)
        record = MemberRecord(file.parts, content_hash, None if planes is None else planes.shape)
        if planes is not None and can_defer(file):
            return record, 0
        with open_atomic_writer(file.path) as stream:
            if planes is not None:
                with suppress(UdcsitError):  # values that uint16 cannot hold are spooled unconverted
                    self._write_frame(stream, convert_planes(file, planes, "uint16"))
            if stream.tell() == 0:
                stream.write(content.data)
            return record, stream.tell()


def _parse_bayer_planes(file: SourceFile, content: np.ndarray) -> np.ndarray | None:
    """Return a (4, H, W) view of `content`, or None unless it is a valid array of four planes."""
    if file.suffix != ".npy":
        return None
    try:
        planes = parse_planes(file, content)
    except UdcsitError:
        # It is raised again when the file is needed. By then the archive's checksum has ruled out corruption.
        return None
    return planes if len(planes) == 4 else None
