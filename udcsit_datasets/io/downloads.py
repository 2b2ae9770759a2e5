"""Downloads of complete shards into the local cache, verified against their SHA-256."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UdcsitError
from ..format.manifest import Shard
from .files import PARTIAL_SUFFIX, compute_sha256, compute_stat_fingerprint, generate_partial_path, validate_free_space

if TYPE_CHECKING:
    from .remote import RemoteStore

MAX_DOWNLOAD_ATTEMPTS = 2
"""Bytes that do not match their hash may have been corrupted in transit."""
_ABANDONED_AFTER_SECONDS = 3600


def get_cache_directory(cache_dir: Path | None = None) -> Path:
    """Return this package's directory in `cache_dir`, or by default in the Hugging Face cache."""
    from huggingface_hub import constants

    return Path(cache_dir or constants.HF_ASSETS_CACHE, "udcsit-datasets")


def get_shard_cache_directory(cache_dir: Path | None = None) -> Path:
    """Return the directory of the shards that were downloaded from any URL."""
    return get_cache_directory(cache_dir) / "shards"


@contextmanager
def download_temporary_copy(store: "RemoteStore", directory: Path, shard: Shard) -> Iterator[Path]:
    """Yield an unverified download of `shard` in the cache `directory`, which is then deleted unless it was renamed."""
    parent_directory = (directory / shard.path).parent
    _remove_abandoned_downloads(parent_directory)
    try:
        temporary_path = generate_partial_path(parent_directory)
        temporary_path.touch()
    except OSError as error:
        raise UdcsitError(
            f"{directory}: cannot write to the cache ({error.strerror}); pass another cache_dir, or set HF_HOME"
        ) from None
    try:
        validate_free_space(parent_directory, shard.size)
        store.download_file(shard.path, temporary_path)
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def download_shard(store: "RemoteStore", directory: Path, shard: Shard) -> None:
    """Download a shard into `directory` unless it is there, and verify it. A corrupt copy is downloaded once more."""
    path = directory / shard.path
    if path.exists() and verify_or_evict_shard(path, shard):
        return
    for _ in range(MAX_DOWNLOAD_ATTEMPTS):
        with download_temporary_copy(store, directory, shard) as temporary_path:
            if compute_sha256(temporary_path) == shard.sha256:
                temporary_path.replace(path)
                _write_marker(_get_marker_path(path, shard))
                return
    raise UdcsitError(
        f"{store.describe_file(shard.path)}: corrupt shard: its SHA-256 does not match the manifest. "
        "Run `udcsit verify` for repair instructions"
    )


def verify_or_evict_shard(path: Path, shard: Shard) -> bool:
    """Return whether a cached file has the SHA-256 of `shard`, and delete it if not.

    A marker file records a match, so that the file is not hashed again until its stat fingerprint changes.
    """
    marker_path = _get_marker_path(path, shard)
    if not marker_path.exists() and compute_sha256(path) != shard.sha256:
        with suppress(OSError):
            path.unlink()  # In the Hub's cache, this removes only the snapshot's link to the blob.
        return False
    _write_marker(marker_path)
    return True


def _remove_abandoned_downloads(directory: Path) -> None:
    """Delete the temporary files that killed processes have left in `directory`."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()


def _get_marker_path(path: Path, shard: Shard) -> Path:
    return get_cache_directory() / "checked" / f"{shard.sha256}-{compute_stat_fingerprint(path)}"


def _write_marker(marker_path: Path) -> None:
    with suppress(OSError):  # Without a marker, the file is hashed on every load.
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
