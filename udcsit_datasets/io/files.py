"""File-system operations. The writes are atomic: after a crash, a path has either its old or its new content."""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rich.filesize import decimal

from ..errors import UdcsitError
from ..format.ids import compute_digest

if TYPE_CHECKING:
    import filelock

PARTIAL_SUFFIX = ".partial"
"""The suffix of every temporary file and directory."""
_STAGING_SUFFIX = f".staging{PARTIAL_SUFFIX}"
_STAGED_CONTENT_NAME = "content"


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, accept a name such as `~old` that is no user's home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_missing_or_empty(path: Path) -> bool:
    """Return whether `path` does not exist or is an empty directory."""
    if not path.exists():
        return True
    return path.is_dir() and not any(path.iterdir())


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_stat_fingerprint(path: Path, resolved_path: str = "") -> str:
    """Return a digest of a file's resolved path, size, mtime and ctime, which changes whenever its content may have.

    Pass `resolved_path`, if it is known, to avoid resolving `path` again.
    """
    stat = path.stat()
    if not resolved_path:
        resolved_path = str(path.resolve())
    return compute_digest(resolved_path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def validate_free_space(directory: Path, required_bytes: float) -> None:
    """Raise UdcsitError unless the file system of `directory` has `required_bytes` free."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UdcsitError(
            f"{directory}: not enough disk space: about {decimal(int(required_bytes))} is needed and "
            f"{decimal(free_bytes)} is free. Free some space, or choose a directory on another disk"
        )


def validate_writable_path(path: Path) -> None:
    """Create the directory for the file `path`, and raise UdcsitError or OSError if it cannot be written."""
    if path.is_dir():
        raise UdcsitError(f"{path}: the output path is a directory; pass a file name")
    with set_error_filename(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent, suffix=PARTIAL_SUFFIX).close()


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on a file's content or on a directory's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a directory.
            raise
    finally:
        os.close(descriptor)


def create_directory_lock(directory: Path) -> "filelock.BaseFileLock":
    """Create a lock that any user with write access to `directory` can acquire.

    If the file system has no `flock`, the lock is a file that names its owner's process.
    """
    import filelock

    mode = directory.stat().st_mode & 0o666
    with tempfile.TemporaryFile(dir=directory, suffix=PARTIAL_SUFFIX) as probe_file:
        try:
            fcntl.flock(probe_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return filelock.SoftFileLock(directory / "lock.pid", mode=mode)
    return filelock.FileLock(directory / "lock", mode=mode)


@contextmanager
def set_error_filename(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError that names a temporary file or, as for a full disk, no file."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            error.filename = str(path)
        raise


def generate_partial_path(directory: Path) -> Path:
    """Create `directory` if necessary, and return a unique path in it for a hidden temporary file."""
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` on success, and deleted on an error."""
    temporary_path = generate_partial_path(path.parent)
    try:
        with set_error_filename(path):
            with temporary_path.open("wb") as file:
                yield file
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically. Text is encoded as UTF-8."""
    with open_atomic_writer(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden directory that is renamed to `path` on success, and deleted on an error.

    The staging directories that killed processes have left beside `path` are deleted first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_staging(path.parent)
    staging_directory = _generate_staging_path(path.parent)
    try:
        with set_error_filename(path):
            staging_directory.mkdir()
            with create_directory_lock(staging_directory):
                content_directory = staging_directory / _STAGED_CONTENT_NAME
                content_directory.mkdir()
                yield content_directory
                content_directory.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _generate_staging_path(directory: Path) -> Path:
    return directory / f".{uuid.uuid4().hex}{_STAGING_SUFFIX}"


def _remove_abandoned_staging(directory: Path) -> None:
    # An owner creates the content directory only after it acquires the lock, so a free lock means that it has exited.
    for content_directory in list(directory.glob(f".*{_STAGING_SUFFIX}/{_STAGED_CONTENT_NAME}")):
        staging_directory = content_directory.parent
        with suppress(OSError):  # includes filelock.Timeout, and another user's directory
            with create_directory_lock(staging_directory).acquire(blocking=False):
                # If locks do not reach the owner's host, the rename makes the owner fail instead of losing some files.
                abandoned_directory = staging_directory.rename(_generate_staging_path(directory))
            shutil.rmtree(abandoned_directory)
