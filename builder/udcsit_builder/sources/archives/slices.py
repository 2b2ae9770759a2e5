"""Archives that are split into several files, called slices: their grouping, order and concatenation."""

import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import get_natural_sort_key

_SLICE_SUFFIX_REGEX = r"([._-](part)?([0-9]+|a[a-z]))"
_ARCHIVE_SUFFIX_PATTERN = re.compile(rf"\.((tar|tgz|gz){_SLICE_SUFFIX_REGEX}?|zip)$", re.IGNORECASE)
_TAR_SLICE_PATTERN = re.compile(rf"(?P<archive_name>.*\.tar){_SLICE_SUFFIX_REGEX}", re.IGNORECASE)
_DOWNLOAD_COUNTER_PATTERN = re.compile(r" ?\([0-9]{1,2}\)(?=\.)")
"""The " (1)" that a browser adds to the name of a file that it downloads again."""
_DRIVE_PART_PATTERN = re.compile(r"(?P<download>.+-[0-9]{8}T[0-9]{6}Z(?:-[0-9])?)-(?P<number>[0-9]{3})\.zip")
"""Google Drive sends a large directory as several zip files, each with some of its files."""
_GZIP_MAGIC = b"\x1f\x8b\x08"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257

type ProgressCallback = Callable[[int], None]
"""A function that receives the number of bytes of every read from an archive's slices."""


def is_archive_name(filename: str) -> bool:
    """Return whether `filename` has the suffix of an archive or of a slice."""
    return _ARCHIVE_SUFFIX_PATTERN.search(filename) is not None


def is_zip(path: Path) -> bool:
    """Return whether `path` has the suffix .zip."""
    return path.suffix.lower() == ".zip"


def is_gzip(path: Path) -> bool:
    """Return whether the file at `path` starts with a gzip header."""
    return _has_magic(path, _GZIP_MAGIC)


def _has_magic(path: Path, magic: bytes, offset: int = 0) -> bool:
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(len(magic)) == magic


def _is_archive_start(path: Path) -> bool:
    return _has_magic(path, _TAR_MAGIC, _TAR_MAGIC_OFFSET) or is_zip(path) or is_gzip(path)


def group_slices(paths: Iterable[Path]) -> list[list[Path]]:
    """Return the ordered slices of each archive. Raise UdcsitError if a slice is missing or duplicated."""
    archives: list[list[Path]] = []
    for path in sorted(set(paths), key=_make_sort_key):
        if archives:
            previous_path = archives[-1][-1]
            if _is_duplicate_download(previous_path, path):
                raise UdcsitError(f"{previous_path}: a duplicate download of {path.name}; remove one of the two")
            is_next_slice = _is_next_drive_part if is_zip(path) else _is_next_tar_slice
            if is_next_slice(previous_path, path):
                archives[-1].append(path)
                continue
        if not _is_archive_start(path):
            raise UdcsitError(f"{path}: not the start of a tar archive; if it is a slice, the first slice is missing")
        archives.append([path])
    for slices in archives:
        _validate_drive_parts(slices)
    return archives


def _make_sort_key(path: Path) -> tuple[list[str | int], int, Path]:
    """Return a key for natural order, in which a duplicate download directly precedes its original."""
    return get_natural_sort_key(_get_original_name(path)), -len(path.name), path


def _get_original_name(path: Path) -> str:
    return _DOWNLOAD_COUNTER_PATTERN.sub("", path.name)


def _is_duplicate_download(first_path: Path, second_path: Path) -> bool:
    if first_path.name == second_path.name or _get_original_name(first_path) != _get_original_name(second_path):
        return False
    return first_path.stat().st_size == second_path.stat().st_size or not _is_archive_start(second_path)


def _is_next_tar_slice(previous_path: Path, path: Path) -> bool:
    """Return whether `path` continues the archive of `previous_path`. Raise UdcsitError if a number is skipped."""
    previous_tokens = get_natural_sort_key(_get_original_name(previous_path))
    tokens = get_natural_sort_key(_get_original_name(path))
    if is_zip(previous_path) or len(previous_tokens) != len(tokens):
        return False
    differences = [(old, new) for old, new in zip(previous_tokens, tokens, strict=True) if old != new]
    if len(differences) != 1:
        return False
    # A later slice has no header, unless an uncompressed archive was split exactly at the start of a member.
    if _is_archive_start(path) and not _is_uncompressed_slice(previous_path, path):
        return False
    previous_token, token = differences[0]
    if isinstance(previous_token, int) and token != previous_token + 1:
        raise UdcsitError(f"{path}: slice {previous_token + 1} is missing before it; pass all the slices")
    return True


def _is_uncompressed_slice(previous_path: Path, path: Path) -> bool:
    """Return whether `path` is uncompressed and named as a slice of the same tar archive as `previous_path`."""
    match = _TAR_SLICE_PATTERN.fullmatch(path.name)
    return match is not None and previous_path.name.startswith(match["archive_name"]) and not is_gzip(path)


def _match_drive_part(path: Path) -> re.Match[str] | None:
    return _DRIVE_PART_PATTERN.fullmatch(_get_original_name(path))


def _is_next_drive_part(previous_path: Path, path: Path) -> bool:
    previous_match = _match_drive_part(previous_path)
    match = _match_drive_part(path)
    if not previous_match or not match:
        return False
    return previous_match["download"] == match["download"]


def _validate_drive_parts(paths: list[Path]) -> None:
    """Raise UdcsitError if the part numbers of a Google Drive download have a gap."""
    numbers = {int(match["number"]) for match in map(_match_drive_part, paths) if match}
    for number in range(1, max(numbers, default=0)):
        if number in numbers:
            continue
        # Google Drive sends a very large file unzipped, under one of the part numbers.
        numbered_paths = paths[0].parent.glob(f"*-{number:03}.*")
        has_unzipped_part = any(not is_zip(path) for path in numbered_paths)
        if not has_unzipped_part:
            raise UdcsitError(f"{paths[-1]}: part {number:03} of this download is missing; pass all the parts")


class ConcatenatedReader(io.RawIOBase):
    """A seekable stream over the concatenation of the files in `paths`."""

    def __init__(self, paths: list[Path], on_progress: ProgressCallback) -> None:
        self._paths = paths
        self._on_progress = on_progress
        self._position = 0
        self._start_offsets = [0, *accumulate(path.stat().st_size for path in paths[:-1])]

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Set and return the position. SEEK_END is not supported."""
        if whence == io.SEEK_CUR:
            self._position += offset
        else:
            self._position = offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Read into `buffer` up to the end of the current file, and return the number of bytes read."""
        index = bisect_right(self._start_offsets, self._position) - 1
        with self._paths[index].open("rb", buffering=0) as stream:
            stream.seek(self._position - self._start_offsets[index])
            byte_count = stream.readinto(buffer)
        self._position += byte_count
        self._on_progress(byte_count)
        return byte_count
