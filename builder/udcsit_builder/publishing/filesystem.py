"""Publication to a directory, such as a lab's shared storage.

Each shard is stored once in `revisions/.store`, under its SHA-256. Each `revisions/<tag>` is a complete dataset whose
shards are links to the store. Published files get the target directory's group and permissions, whatever the umask.
"""

import hashlib
import os
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from udcsit_datasets.errors import DatasetNotFoundError, UdcsitError, format_truncated_list
from udcsit_datasets.format.manifest import DATASET_DICT_FILENAME, MANIFEST_FILENAME, Shard
from udcsit_datasets.io.files import (
    PARTIAL_SUFFIX,
    create_directory_lock,
    flush_to_disk,
    generate_partial_path,
    open_atomic_writer,
    validate_free_space,
)
from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.revisions import REVISIONS_DIRECTORY_NAME, TAGS_FILENAME, Revision, locate_revision

from ..concurrency import map_on_threads
from ..storage.integrity import find_corrupt_shards, is_shard_intact
from ..storage.workspace import remove_path
from .release import Publication, Release

_STORE_DIRECTORY = ".store"
_COPY_BLOCK_BYTES = 4 * 2**20
_READ_BITS = 0o444
_ALL_MODE_BITS = 0o7777


def publish_to_directory(release: Release, target: Path) -> Publication:
    """Publish `release` in `target`, and repair corrupt copies of its shards in the earlier revisions there."""
    for directory in (target, *target.parents):
        if (directory / MANIFEST_FILENAME).is_file() and (directory / DATASET_DICT_FILENAME).is_file():
            raise UdcsitError(f"{target}: {directory} is a dataset itself; publish to a directory outside it")
    publisher = _DirectoryPublisher(release, target)
    return publisher.plan_release() if release.dry_run else publisher.publish_release()


@dataclass(frozen=True)
class _Permissions:
    """The mode bits and group that published files and directories inherit."""

    mode: int
    group_id: int

    def apply_permissions(self, path_or_descriptor: Path | int) -> None:
        """Set the group and add mode bits, if this user owns the path. No file is made writable."""
        status = os.stat(path_or_descriptor)  # noqa: PTH116
        if status.st_uid != os.geteuid():
            return
        inheritable_bits = _ALL_MODE_BITS if stat.S_ISDIR(status.st_mode) else _READ_BITS
        mode = stat.S_IMODE(status.st_mode) | (self.mode & inheritable_bits)
        with suppress(PermissionError):  # Some file systems have no owners.
            os.chown(path_or_descriptor, -1, self.group_id)
        with suppress(PermissionError):
            os.chmod(path_or_descriptor, mode)  # noqa: PTH101

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the permissions that the contents of `directory` inherit."""
        status = directory.stat()
        mode = stat.S_IMODE(status.st_mode) & ~stat.S_ISVTX
        if mode & stat.S_IWGRP:
            mode |= stat.S_ISGID  # The lock file then gets the group too.
        return cls(mode, status.st_gid)

    def create_directory(self, directory: Path) -> None:
        """Create `directory` if it is missing, and apply the permissions to it."""
        directory.mkdir(exist_ok=True)
        self.apply_permissions(directory)

    def write_text(self, path: Path, text: str) -> None:
        """Write a read-only file atomically."""
        with open_atomic_writer(path) as file:
            file.write(text.encode())
            self.finalize_file(file, path)

    def finalize_file(self, file: BinaryIO, destination: Path) -> None:
        """Make a new file read-only, apply the permissions, and flush it to the disk.

        If it replaces a file at `destination`, it also gets that file's read permissions.
        """
        file.flush()
        descriptor = file.fileno()
        previous_mode = destination.stat().st_mode if destination.exists() else 0
        with suppress(PermissionError):
            os.fchmod(descriptor, (os.fstat(descriptor).st_mode | previous_mode) & _READ_BITS)
        self.apply_permissions(descriptor)
        os.fsync(descriptor)


def _create_target_directory(directory: Path) -> None:
    """Create `directory` and its missing parents. Each inherits the permissions of a group-writable parent."""
    if directory.exists():
        return
    _create_target_directory(directory.parent)
    directory.mkdir(exist_ok=True)
    parent_mode = directory.parent.stat().st_mode
    if parent_mode & stat.S_IWGRP and not parent_mode & stat.S_ISVTX:  # The sticky bit excludes /tmp.
        _Permissions.from_directory(directory.parent).apply_permissions(directory)


class _DirectoryPublisher:
    """The publication of one release to one target directory."""

    def __init__(self, release: Release, target: Path) -> None:
        self._release = release
        self._target = target
        self._revisions_directory = target / REVISIONS_DIRECTORY_NAME
        self._store_directory = self._revisions_directory / _STORE_DIRECTORY
        self._tag_directory = self._revisions_directory / release.tag
        self._tag_list_path = self._revisions_directory / TAGS_FILENAME

    def plan_release(self) -> Publication:
        """Return the result of a dry run. A tag whose shards are missing or corrupt is not "unchanged"."""
        release = self._release
        if not self._tag_directory.exists():
            return release.describe_transfer(self._find_missing_shards(), self._locate_newest_revision())
        self._validate_existing_tag()
        corrupt_shards = find_corrupt_shards(self._tag_directory, release.shards, release.progress)
        if not corrupt_shards:
            return release.describe_unchanged()
        publication = release.describe_transfer(self._find_missing_shards(), None)
        remark = f"Would repair {len(corrupt_shards):,} corrupt shards of {release.tag}"
        return replace(publication, changes=[], remarks=[remark])

    def publish_release(self) -> Publication:
        """Copy the missing shards, repair earlier revisions, and add the tag unless it exists."""
        _create_target_directory(self._target)
        permissions = _Permissions.from_directory(self._target)
        self._prepare_directories(permissions)
        with create_directory_lock(self._store_directory):
            for temporary_path in self._store_directory.glob(f".*{PARTIAL_SUFFIX}"):
                remove_path(temporary_path)
            tag_exists = self._tag_directory.exists()
            if tag_exists:
                self._validate_existing_tag()
            missing_shards = self._find_missing_shards()
            self._copy_shards(missing_shards, permissions)
            repaired_tags = self._repair_revisions(missing_shards)
            if tag_exists:
                publication = self._release.describe_unchanged()
            else:
                publication = self._release.describe_transfer(missing_shards, self._locate_newest_revision())
                self._add_revision(publication.changes, permissions)
        remarks = [f"Repaired corrupt shards of {format_truncated_list(repaired_tags)}"] if repaired_tags else []
        return replace(publication, remarks=remarks)

    def _prepare_directories(self, permissions: _Permissions) -> None:
        """Create the revisions and store directories, and apply `permissions` to this user's earlier publications."""
        for directory in (self._revisions_directory, self._store_directory):
            permissions.create_directory(directory)
            if not os.access(directory, os.W_OK | os.X_OK):
                raise UdcsitError(
                    f"{directory}: you have no write permission. If its owner publishes again, even under an existing "
                    f"tag, it gets the permissions of {self._target}"
                )
        for path in self._revisions_directory.rglob("*"):
            if not path.is_symlink() and PARTIAL_SUFFIX not in str(path):
                permissions.apply_permissions(path)

    def _validate_existing_tag(self) -> None:
        self._release.validate_existing_tag(_try_locate_revision(self._tag_directory), self._target)

    def _locate_newest_revision(self) -> Revision | None:
        return _try_locate_revision(self._target) if self._tag_list_path.exists() else None

    def _find_missing_shards(self) -> list[Shard]:
        """Return the release's shards that are missing or corrupt in the store."""
        shards = self._release.shards

        def is_missing(shard: Shard) -> bool:
            is_intact = is_shard_intact(self._store_directory / shard.sha256, shard)
            advance_progress(shard.size)
            return not is_intact

        total_bytes = sum(shard.size for shard in shards)
        with track_progress("Checking the store", total_bytes, self._release.progress) as advance_progress:
            results = map_on_threads(is_missing, shards)
            return [shard for shard, missing in zip(shards, results, strict=True) if missing]

    def _copy_shards(self, shards: list[Shard], permissions: _Permissions) -> None:
        """Copy `shards` to the store. They are never linked, so that no change to the source can affect a revision."""
        total_bytes = sum(shard.size for shard in shards)
        validate_free_space(self._store_directory, total_bytes)
        source_directory = self._release.revision.fetch_shards(shards)

        def copy_shard(shard: Shard) -> None:
            source_path = source_directory / shard.path
            store_path = self._store_directory / shard.sha256
            hasher = hashlib.sha256()
            with source_path.open("rb") as source, open_atomic_writer(store_path) as destination:
                while block := source.read(_COPY_BLOCK_BYTES):
                    hasher.update(block)
                    destination.write(block)
                    advance_progress(len(block))
                if hasher.hexdigest() != shard.sha256:
                    raise UdcsitError(
                        f"{source_path}: corrupt shard: its SHA-256 does not match the manifest. "
                        "Run `udcsit verify` for the repair command"
                    )
                permissions.finalize_file(destination, store_path)

        with track_progress("Copying", total_bytes, self._release.progress) as advance_progress:
            list(map_on_threads(copy_shard, shards))
        flush_to_disk(self._store_directory)

    def _repair_revisions(self, copied_shards: list[Shard]) -> list[str]:
        """Replace corrupt copies of the release's shards with links to the store, and return the repaired tags."""
        release_shards = self._release.shards
        repaired_tags = []
        for directory in sorted(self._revisions_directory.glob("[!.]*/")):
            revision = _try_locate_revision(directory)
            if revision is None:
                continue
            for shard in set(revision.manifest.iterate_shards()).intersection(release_shards):
                path = revision.directory / shard.path
                store_path = self._store_directory / shard.sha256
                if path.exists() and path.samefile(store_path):
                    # A symlink was repaired when its target was copied.
                    if shard in copied_shards:
                        repaired_tags.append(revision.directory.name)
                elif not is_shard_intact(path, shard):
                    temporary_link = generate_partial_path(path.parent)
                    _create_link(temporary_link, store_path, path.parent)
                    temporary_link.replace(path)
                    flush_to_disk(path.parent)
                    repaired_tags.append(revision.directory.name)
        return list(dict.fromkeys(repaired_tags))

    def _add_revision(self, changes: list[str], permissions: _Permissions) -> None:
        """Assemble the revision in a staging directory, and rename that to `revisions/<tag>`."""
        release = self._release
        staging_directory = generate_partial_path(self._store_directory)
        permissions.create_directory(staging_directory)
        for shard in release.shards:
            link = staging_directory / shard.path
            permissions.create_directory(link.parent)
            _create_link(link, self._store_directory / shard.sha256, (self._tag_directory / shard.path).parent)
        for name, text in release.render_metadata_files(changes, None).items():
            permissions.write_text(staging_directory / name, text)
        for directory in (*staging_directory.glob("*/"), staging_directory):
            flush_to_disk(directory)
        # Readers skip a listed tag that has no directory, so the rename alone commits the revision.
        earlier_tags = self._tag_list_path.read_text() if self._tag_list_path.exists() else ""
        permissions.write_text(self._tag_list_path, f"{release.tag}\n{earlier_tags}")
        staging_directory.rename(self._tag_directory)
        flush_to_disk(self._revisions_directory)


def _try_locate_revision(path: Path) -> Revision | None:
    try:
        return locate_revision(path)
    except DatasetNotFoundError:
        return None


def _create_link(link: Path, target: Path, final_directory: Path) -> None:
    """Create a hard link or, if that fails, a relative symlink that resolves once it is in `final_directory`.

    Most systems permit only a file's owner to create a hard link to it.
    """
    try:
        link.hardlink_to(target)
    except OSError:
        link.symlink_to(os.path.relpath(target, final_directory))
