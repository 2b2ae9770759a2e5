"""Listing and writing of the files under a URL, and comparison of a listed file with a local one."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import DatasetNotFoundError, UdcsitError
from udcsit_datasets.io.remote import RemoteStore
from udcsit_datasets.io.revisions import read_optional_file
from udcsit_datasets.io.urls import is_bucket_url

_MULTIPART_CHUNK_BYTES = 50 * 2**20
"""The part size of the multipart uploads of s3fs."""


@dataclass(frozen=True)
class ListedFile:
    """A file's size in bytes and its S3 ETag, which is empty on other file systems."""

    size: int
    etag: str

    def matches_file_etag(self, path: Path) -> bool:
        """Return whether the ETag is the digest of the local file `path`.

        False does not show that the contents differ, since some servers and kinds of encryption use other ETags.
        """
        if not self.etag:
            return False
        with path.open("rb") as file:
            if "-" not in self.etag:
                return self.etag == hashlib.file_digest(file, _create_md5).hexdigest()
            part_digests = []
            while part := file.read(_MULTIPART_CHUNK_BYTES):
                part_digests.append(_create_md5(part).digest())
        return self.etag == f"{_create_md5(b''.join(part_digests)).hexdigest()}-{len(part_digests)}"


def list_files(store: RemoteStore) -> dict[str, ListedFile]:
    """List every file under `store`, by relative path. No cached listing is used."""

    async def request_listing(filesystem: Any, root: str) -> dict[str, ListedFile]:
        unwrapped_filesystem = getattr(filesystem, "sync_fs", filesystem)
        unwrapped_filesystem.invalidate_cache()
        prefix = unwrapped_filesystem._strip_protocol(root).rstrip("/") + "/"
        entries = await filesystem._find(root, detail=True)
        return {
            name.removeprefix(prefix): ListedFile(entry["size"], entry.get("ETag", "").strip('"'))
            for name, entry in entries.items()
        }

    try:
        return store.call_filesystem("", request_listing)
    except DatasetNotFoundError:
        return {}


def write_file(store: RemoteStore, path: str, content: bytes, mode: str = "overwrite") -> None:
    """Write a small file. With `mode="create"`, the write fails if the file exists."""
    _call_writer(store, path, lambda filesystem, destination: filesystem._pipe_file(destination, content, mode=mode))


def create_file_exclusively(store: RemoteStore, path: str, content: bytes) -> bool:
    """Create a small file unless it exists, and return whether it then has `content`."""
    stored_content = read_optional_file(store, path)
    if stored_content is not None:
        return stored_content == content
    try:
        write_file(store, path, content, mode="create")
    except FileExistsError, UdcsitError:
        # Servers report a conflict in different ways, and a repeated request conflicts with its own first attempt.
        stored_content = read_optional_file(store, path)
        if stored_content is None:
            raise
        return stored_content == content
    return True


def upload_file(store: RemoteStore, source: Path, path: str) -> None:
    """Copy the local file `source` to `path`."""
    _call_writer(store, path, lambda filesystem, destination: filesystem._put_file(str(source), destination))


def try_copy_file(store: RemoteStore, source_path: str, path: str) -> bool:
    """Copy a file on the server, and return whether that succeeded. Not every file system supports it."""
    source = store.get_filesystem_path(source_path)
    with suppress(UdcsitError):
        _call_writer(store, path, lambda filesystem, destination: filesystem._cp_file(source, destination))
        return True
    return False


def _call_writer(store: RemoteStore, path: str, request: Callable[[Any, str], Awaitable[object]]) -> None:
    """Run a `request` that writes `path`, after creating its parent directories if the file system has directories."""
    if not is_bucket_url(store.describe_file()):  # There, `makedirs` would create a bucket whose name is mistyped.
        parent_path = path.rpartition("/")[0]
        store.call_filesystem(parent_path, lambda filesystem, parent: filesystem._makedirs(parent, exist_ok=True))
    try:
        store.call_filesystem(path, request)
    except DatasetNotFoundError:
        raise UdcsitError(
            f"{store.describe_file(path)}: cannot write the file, since its bucket does not exist. "
            "Check the URL, or create the bucket"
        ) from None


def _create_md5(content: bytes = b"") -> Any:
    return hashlib.md5(content, usedforsecurity=False)
