"""Detection of a dataset's missing and corrupt files."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from udcsit_datasets.errors import DatasetNotFoundError, UdcsitError
from udcsit_datasets.format.manifest import (
    CARD_FILENAME,
    DATASET_DICT_FILENAME,
    INFO_FILENAME,
    STATE_FILENAME,
    Shard,
)
from udcsit_datasets.io.downloads import MAX_DOWNLOAD_ATTEMPTS, download_temporary_copy, get_shard_cache_directory
from udcsit_datasets.io.files import compute_sha256
from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.revisions import Revision, read_optional_file
from udcsit_datasets.io.shards import map_shard

from ..concurrency import map_on_threads

if TYPE_CHECKING:
    from udcsit_datasets.io.remote import RemoteStore

MAX_CONCURRENT_REMOTE_SHARDS = 4
"""The number of remote shards that are verified concurrently, each in a temporary file."""
_ACCESS_DENIED_CAUSE = "access was denied: the file is missing, or your credentials have expired or may not read it"


def is_shard_intact(path: Path, shard: Shard) -> bool:
    """Return whether the file at `path` has the size and SHA-256 of `shard`."""
    return path.is_file() and path.stat().st_size == shard.size and compute_sha256(path) == shard.sha256


def diagnose_shard(directory: Path, shard: Shard) -> str | None:
    """Return an error message if the shard is missing, or its size, hash or row count differs from the manifest's."""
    path = directory / shard.path
    if not path.is_file():
        return f"{path}: corrupt shard: the file is missing"
    size = path.stat().st_size
    if size != shard.size:
        return f"{path}: corrupt shard: its size is {size:,} bytes; expected {shard.size:,}"
    if compute_sha256(path) != shard.sha256:
        return f"{path}: corrupt shard: its SHA-256 does not match the manifest"
    try:
        map_shard(directory, shard)
    except UdcsitError as error:
        return str(error)
    return None


def diagnose_remote_shard(store: RemoteStore, shard: Shard) -> str | None:
    """Apply `diagnose_shard` to a temporary download of a shard of the dataset at `store`, never to a cached copy."""
    from udcsit_datasets.io.remote import AccessDeniedError

    url = store.describe_file(shard.path)
    for _ in range(MAX_DOWNLOAD_ATTEMPTS):
        try:
            with download_temporary_copy(store, get_shard_cache_directory(), shard) as path:
                message = diagnose_shard(path.parent, shard.model_copy(update={"path": path.name}))
        except DatasetNotFoundError:
            return f"{url}: corrupt shard: the file is missing"
        except AccessDeniedError:
            return f"{url}: {_ACCESS_DENIED_CAUSE}"
        if message is None:
            return None
    return str(message).replace(str(path), url)


def find_corrupt_shards(directory: Path, shards: Sequence[Shard], progress: bool = False) -> dict[Shard, str]:
    """Verify `shards` concurrently, and return the error message of each corrupt shard."""
    return _diagnose_shards(partial(diagnose_shard, directory), shards, progress)


def find_corrupt_remote_shards(store: RemoteStore, shards: Sequence[Shard], progress: bool = False) -> dict[Shard, str]:
    """Verify `shards` of the dataset at `store`, and return the error message of each corrupt shard."""
    return _diagnose_shards(partial(diagnose_remote_shard, store), shards, progress, MAX_CONCURRENT_REMOTE_SHARDS)


def _diagnose_shards(
    diagnose: Callable[[Shard], str | None], shards: Sequence[Shard], progress: bool, workers: int | None = None
) -> dict[Shard, str]:
    def diagnose_with_progress(shard: Shard) -> str | None:
        message = diagnose(shard)
        advance_progress(shard.size)
        return message

    with track_progress("Verifying", sum(shard.size for shard in shards), progress) as advance_progress:
        messages = map_on_threads(diagnose_with_progress, shards, workers)
        return {shard: message for shard, message in zip(shards, messages, strict=True) if message}


def find_corrupt_metadata_files(revision: Revision) -> dict[str, str]:
    """Return an error message, by relative path, for each metadata file that the upstream loaders need and cannot read.

    The manifest has no hashes of these files, since a user may edit the card. `revision` must not be on the Hub.
    """
    splits = revision.manifest.splits
    split_files = [f"{split}/{filename}" for split in splits for filename in (STATE_FILENAME, INFO_FILENAME)]
    messages = {}
    for path in (CARD_FILENAME, DATASET_DICT_FILENAME, *split_files):
        if revision.store:
            message = _diagnose_remote_metadata_file(revision.store, path)
        else:
            message = _diagnose_local_metadata_file(revision.directory / path)
        if message:
            messages[path] = message
    return messages


def _diagnose_local_metadata_file(path: Path) -> str | None:
    return _diagnose_metadata_content(str(path), path.read_bytes() if path.is_file() else None)


def _diagnose_remote_metadata_file(store: RemoteStore, path: str) -> str | None:
    from udcsit_datasets.io.remote import AccessDeniedError

    url = store.describe_file(path)
    try:
        return _diagnose_metadata_content(url, read_optional_file(store, path))
    except AccessDeniedError:
        return f"{url}: {_ACCESS_DENIED_CAUSE}"


def _diagnose_metadata_content(location: str, content: bytes | None) -> str | None:
    if content is None:
        return f"{location}: the file is missing"
    if location.endswith(".json"):
        try:
            json.loads(content)
        except ValueError:
            return f"{location}: it is not JSON"
    return None
