"""Memory mapping of Arrow shards, and the shared locks that keep a rebuild from deleting shards in use.

An Arrow row does not record its file. So that an error can name a corrupt shard, each compact column carries its
shard locations in its field metadata: the shards, or the dataset directories, that its rows may come from.
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import UdcsitError
from ..format.manifest import ANNOTATIONS_CONFIG, Manifest, Shard
from ..format.schema import is_compact
from .resources import disable_read_ahead

_SHARD_LOCATIONS_KEY = b"udcsit:shard_locations"


def map_shard(directory: Path, shard: Shard, lock: bool = True) -> pa.Table:
    """Memory-map a shard of the dataset in `directory` as a table.

    With `lock`, the file has a shared lock for as long as any part of the table is referenced.

    Raises:
        UdcsitError: If the shard is missing, is not valid Arrow, or has the wrong size or row count.
    """
    path = directory / shard.path
    try:
        mapping = _map_file(path, lock)
        if mapping.size != shard.size:
            raise create_corrupt_shard_error(path, f"it has {mapping.size:,} bytes, and should have {shard.size:,}")
        with disable_read_ahead(mapping):
            table = pa.ipc.open_stream(mapping).read_all()
            table.validate()  # This also pages in the metadata columns while read-ahead is disabled.
    except FileNotFoundError:
        raise create_corrupt_shard_error(path, "it is missing") from None
    except (OSError, pa.ArrowException) as error:
        raise create_corrupt_shard_error(path, error) from None
    if table.num_rows != shard.rows:
        raise create_corrupt_shard_error(path, f"it has {table.num_rows} rows, and should have {shard.rows}")
    # The location is the directory, because concatenated tables keep only the first table's metadata.
    return attach_shard_locations(table, [str(directory)])


def map_split(directory: Path, manifest: Manifest, split: str, config: str = ANNOTATIONS_CONFIG) -> pa.Table:
    """Memory-map the shards of one config of a split as one table."""
    shards = manifest.get_split(split).get_shards(config)
    return pa.concat_tables(map_shard(directory, shard) for shard in shards)


def create_corrupt_shard_error(path: Path | str | None, cause: object) -> UdcsitError:
    """Create the error for a corrupt shard. `path` is None if the shard is unknown."""
    if path:
        return UdcsitError(f"{path}: corrupt shard: {cause}. Run `udcsit verify` for repair instructions")
    return UdcsitError(f"corrupt shard: {cause}. Run `udcsit verify` for its path and for repair instructions")


def attach_shard_locations(table: pa.Table, locations: list[str]) -> pa.Table:
    """Return `table` with `locations` in the field metadata of its compact columns. No data is copied."""
    for index, field in enumerate(table.schema):
        if is_compact(field.type):
            metadata = {**(field.metadata or {}), _SHARD_LOCATIONS_KEY: json.dumps(locations)}
            table = table.set_column(index, field.with_metadata(metadata), table.column(index))
    return table


def get_shard_locations(field: pa.Field) -> list[str]:
    """Return the locations that `attach_shard_locations` stored in `field`, or an empty list."""
    metadata = field.metadata or {}
    return json.loads(metadata.get(_SHARD_LOCATIONS_KEY, "[]"))


def find_shard(locations: Iterable[str], predicate: Callable[[pa.Table], bool]) -> Path | None:
    """Return the first shard at `locations` whose table satisfies `predicate`. This is slow, and meant for errors."""
    for path in _iterate_shard_paths(locations):
        with suppress(OSError, pa.ArrowException):
            mapping = _map_file(path, lock=False)
            with disable_read_ahead(mapping):
                if predicate(pa.ipc.open_stream(mapping).read_all()):
                    return path
    return None


def _iterate_shard_paths(locations: Iterable[str]) -> Iterator[Path]:
    for path in map(Path, locations):
        if path.is_dir():
            yield from sorted(path.glob("*/*.arrow"))
        elif path.is_symlink():  # `load_dataset` opens each shard through a link in the cache.
            yield path.parent / path.readlink()
        else:
            yield path


class SharedFileLock:
    """Shared locks on a set of files, which last as long as this object or any copy of it in any process."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._mappings = []
        for path in self._paths:
            with suppress(FileNotFoundError):
                self._mappings.append(_map_file(path, lock=True))

    @property
    def is_complete(self) -> bool:
        """Whether every file existed."""
        return len(self._mappings) == len(self._paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFileLock, (self._paths,)


def remove_file_unless_locked(path: Path) -> None:
    """Delete a file, unless a reader has a shared lock on it."""
    # NFS grants an exclusive lock only on a file that is open for writing.
    mode = "r+b" if os.access(path, os.W_OK) else "rb"
    with path.open(mode) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # The file system has no locks, so no reader has one.
            pass
        path.unlink()


def _map_file(path: Path, lock: bool) -> pa.Buffer:
    """Memory-map a file. With `lock`, it has a shared lock for as long as any part of the mapping is referenced."""
    with pa.memory_map(str(path)) as file:
        if lock:
            # The lock belongs to the open file description, which the mapping keeps after the descriptor is closed.
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(file.fileno(), fcntl.LOCK_SH)
            path.stat()  # Raises if a build deleted the file before the lock was acquired.
        return file.read_buffer()
