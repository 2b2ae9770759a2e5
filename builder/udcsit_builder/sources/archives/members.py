"""Sequential reading of the members of a tar or zip archive, with detection of truncation and corruption."""

import errno
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from stat import S_ISLNK
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.resources import allocate_pooled_array

from .slices import ConcatenatedReader, ProgressCallback, is_gzip, is_zip

_READ_BLOCK_BYTES = 2**20
_CORRUPTION_ERRORS: tuple[Any, ...] = (igzip.BadGzipFile, isal_zlib.error, tarfile.TarError, zipfile.BadZipFile)
_MAX_END_MARKER_BYTES = tarfile.RECORDSIZE + tarfile.BLOCKSIZE
"""A tar archive ends with two blocks of zeros, which are padded with zeros to the end of a record."""
_ZERO_TAIL_BYTES = 4096
"""The number of zeros at the end of an uncompressed archive's last file that indicates an incomplete download."""


@dataclass(frozen=True)
class Member:
    """An archive member other than a directory."""

    name: str
    size: int
    is_regular_file: bool
    """False for a link, a device or a sparse file."""
    read_bytes: Callable[[int], np.ndarray]
    """A function that returns the given number of leading bytes. It is valid until the next member is requested."""


@contextmanager
def translate_zip_errors() -> Iterator[None]:
    """Raise `zipfile.BadZipFile` for corrupt data, instead of the errors of the individual compression methods."""
    try:
        yield
    except (zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise zipfile.BadZipFile(error) from None
    except OSError as error:
        # bz2 raises OSError without an errno, and a corrupt offset makes `seek` fail with EINVAL.
        if error.errno not in (None, errno.EINVAL):
            raise
        raise zipfile.BadZipFile(error) from None


@contextmanager
def open_members(slices: list[Path], on_progress: ProgressCallback) -> Iterator[Iterator[Member]]:
    """Provide an iterator over an archive's members, and raise UdcsitError if the archive is truncated or corrupt."""
    iterate_members = _iterate_zip_members if is_zip(slices[0]) else _iterate_tar_members
    try:
        yield iterate_members(slices, on_progress)
    except EOFError:
        raise UdcsitError(
            f"{slices[-1]}: the archive is truncated; pass all its slices, or download it again"
        ) from None
    except _CORRUPTION_ERRORS as error:
        location = str(slices[0]) if len(slices) == 1 else f"{slices[0]} to {slices[-1]}"
        raise UdcsitError(f"{location}: the archive is corrupt ({error}); download it again") from None


def _iterate_zip_members(paths: list[Path], on_progress: ProgressCallback) -> Iterator[Member]:
    for path in paths:
        try:
            with translate_zip_errors(), zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
                for info in archive.infolist():
                    if not info.is_dir():
                        unix_mode = info.external_attr >> 16
                        is_regular_file = not S_ISLNK(unix_mode)
                        with archive.open(info) as stream:
                            read_bytes = partial(_read_zip_bytes, stream)
                            yield Member(info.filename, info.file_size, is_regular_file, read_bytes)
                    on_progress(info.compress_size)
        except UnicodeDecodeError, NotImplementedError, RuntimeError:
            raise UdcsitError(
                f"{path}: it has a password, an unsupported compression method or names that are not UTF-8; "
                "extract it first"
            ) from None


def _iterate_tar_members(slices: list[Path], on_progress: ProgressCallback) -> Iterator[Member]:
    """Yield the members of one tar archive or several concatenated ones.

    The end is detected here, because `tarfile` treats truncation, a corrupt header or a block of zeros as the end.
    """
    with io.BufferedReader(ConcatenatedReader(slices, on_progress), _READ_BLOCK_BYTES) as slice_stream:
        is_compressed = is_gzip(slices[0])
        stream = igzip.open(slice_stream) if is_compressed else slice_stream
        last_member = None
        while next_byte := stream.peek(1)[:1]:
            if next_byte == b"\0":
                _skip_end_marker(stream)
                if stream.peek(1):
                    continue  # another archive follows
                if last_member and not is_compressed:
                    _verify_nonzero_tail(stream, last_member)
                return
            archive = tarfile.TarFile(fileobj=stream)
            info = archive.next()
            if not info:
                raise tarfile.ReadError("a member's header is not valid")
            if not info.isdir():
                is_regular_file = info.isfile() and not info.issparse()
                yield Member(info.name, info.size, is_regular_file, partial(_read_bytes, stream))
            last_member = info
            stream.seek(archive.offset)
    raise EOFError


def _skip_end_marker(stream: Any) -> None:
    for _ in range(_MAX_END_MARKER_BYTES // tarfile.BLOCKSIZE):
        if any(stream.read(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("a member's header is not valid")
        if stream.peek(1)[:1] != b"\0":
            return
    raise tarfile.ReadError("it has zeros instead of members, as an incomplete download does")


def _verify_nonzero_tail(stream: Any, last_member: tarfile.TarInfo) -> None:
    """Raise ReadError if `last_member` ends in zeros. Without gzip, no checksum shows whether they are data."""
    if last_member.size < _ZERO_TAIL_BYTES:
        return
    stream.seek(last_member.offset_data + last_member.size - _ZERO_TAIL_BYTES)
    if not any(stream.read(_ZERO_TAIL_BYTES)):
        raise tarfile.ReadError("its last file ends in zeros; if that is correct, build from the extracted directory")


def _read_zip_bytes(stream: Any, size: int) -> np.ndarray:
    # This runs in the consumer of `_iterate_zip_members`, outside that generator's error translation.
    with translate_zip_errors():
        return _read_bytes(stream, size)


def _read_bytes(stream: Any, size: int) -> np.ndarray:
    """Read `size` bytes directly into an array. The file objects of `tarfile` would make two more copies."""
    content = allocate_pooled_array((size,), np.uint8)
    for offset in range(0, size, _READ_BLOCK_BYTES):
        block = content.data[offset : offset + _READ_BLOCK_BYTES]
        if stream.readinto(block) < len(block):
            raise EOFError
    return content
