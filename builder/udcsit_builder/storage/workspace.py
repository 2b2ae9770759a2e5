"""A dataset's hidden `.udcsit` directory: the build lock, checkpoints, and records of this machine's source files.

Nothing in it is published, and it may be deleted.
"""

import os
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import pydantic

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.manifest import (
    ANNOTATIONS_CONFIG,
    MANIFEST_FILENAME,
    PREVIEW_CONFIG,
    SPLITS,
    WORK_DIRECTORY_NAME,
    Manifest,
    Shard,
)
from udcsit_datasets.io.files import (
    compute_stat_fingerprint,
    create_directory_lock,
    is_missing_or_empty,
    set_error_filename,
    write_file,
)
from udcsit_datasets.io.revisions import Revision, is_dataset, locate_revision, validate_unpublished_path

from .atomic_switch import finish_switch
from .checkpoints import AlignmentFailureRecord, ShardCheckpoint
from .integrity import find_corrupt_shards
from .previews import ReviewImages
from .reader import StoredDataset, open_dataset

SHARD_DIRECTORIES = (*SPLITS, ANNOTATIONS_CONFIG, PREVIEW_CONFIG)
"""The subdirectories of a dataset that contain shards."""

_INDEX_FILENAME = "index.json"
_VERIFIED_SHARDS_FILENAME = "intact"
_SPOOL_DIRECTORY = "archives"
_ALIGNMENT_FAILURE_DIRECTORY = "refused"
_REVIEW_IMAGE_DIRECTORY = "pictures"
_PERSISTENT_NAMES = (
    "lock",
    "lock.pid",
    _INDEX_FILENAME,
    _VERIFIED_SHARDS_FILENAME,
    _SPOOL_DIRECTORY,
    _ALIGNMENT_FAILURE_DIRECTORY,
    _REVIEW_IMAGE_DIRECTORY,
)
"""The workspace entries that remain after a build has finished."""

type CommandArgument = str | Path


def format_command_line(*arguments: CommandArgument) -> str:
    """Format a shell-quoted `udcsit` command line."""
    return shlex.join(["udcsit", *map(str, arguments)])


def pin_source(source: Path) -> CommandArgument:
    """Return an argument that identifies `source` in a later command.

    A local dataset becomes the directory of its exact revision, and a Hub repo becomes a string.
    """
    if not is_dataset(source):
        return source
    untagged_path = Path(str(source).rpartition("@")[0])
    is_local = source.exists() or untagged_path.exists()
    return locate_revision(source).directory if is_local else str(source)


class SourceCommand(pydantic.BaseModel, frozen=True):
    """The command that supplied the frames of some pairs.

    Attributes:
        command: The name of the `udcsit` command.
        arguments: Its arguments. A path starts with "./", and is relative to the dataset directory.
        ids: The ids of the pairs.
    """

    command: str
    arguments: list[str]
    ids: list[str]

    @classmethod
    def from_arguments(
        cls, directory: Path, command: str, arguments: Iterable[CommandArgument], pair_ids: Iterable[str]
    ) -> Self:
        """Create the record, with each `Path` in `arguments` made relative to the dataset's `directory`."""
        stored_arguments = [
            f"./{os.path.relpath(argument.resolve(), directory)}" if isinstance(argument, Path) else argument
            for argument in arguments
        ]
        return cls(command=command, arguments=stored_arguments, ids=sorted(pair_ids))

    def resolve_arguments(self, directory: Path) -> list[CommandArgument]:
        """Return the arguments, with each path resolved against the dataset's `directory`."""
        return [
            (directory / argument).resolve() if argument.startswith("./") else argument for argument in self.arguments
        ]


class WorkspaceIndex(pydantic.BaseModel, frozen=True):
    """The workspace's record of the source files on this machine.

    Attributes:
        file_hashes: The hashes of source files by stat fingerprint, so that unchanged files are not read again.
        suppliers: The commands that supplied the pairs' frames.
    """

    file_hashes: dict[str, str] = {}
    suppliers: list[SourceCommand] = []

    def merge_source_commands(self, latest_command: SourceCommand, pair_ids: Collection[str]) -> list[SourceCommand]:
        """Return the source commands after `latest_command`. Each of `pair_ids` keeps only its most recent command."""
        remaining_ids = set(pair_ids) - set(latest_command.ids)
        earlier_commands = [
            command.model_copy(update={"ids": sorted(remaining_ids.intersection(command.ids))})
            for command in self.suppliers
        ]
        return [command for command in (*earlier_commands, latest_command) if command.ids]


@dataclass(frozen=True)
class Workspace:
    """The workspace of one dataset.

    Attributes:
        directory: The dataset directory, which contains `.udcsit`.
    """

    directory: Path

    @property
    def _root(self) -> Path:
        return self.directory / WORK_DIRECTORY_NAME

    @property
    def scratch_directory(self) -> Path:
        """The directory of the shards that are being written."""
        return self._root / "scratch"

    @property
    def staging_directory(self) -> Path:
        """The directory of finished shards and their checkpoints, until the commit."""
        return self._root / "staged"

    @property
    def spool_directory(self) -> Path:
        """The directory of archive listings and spooled frames."""
        return self._root / _SPOOL_DIRECTORY

    def validate_directory(self) -> None:
        """Raise UdcsitError unless the dataset directory is new, empty or a udcsit dataset, and is not published."""
        validate_unpublished_path(self.directory)
        for name in SHARD_DIRECTORIES:
            validate_unpublished_path(self.directory / name)
        if (self.directory / MANIFEST_FILENAME).exists():
            Manifest.from_directory(self.directory)
        elif not is_missing_or_empty(self.directory) and not self._root.is_dir():
            raise UdcsitError(f"{self.directory}: it exists and is not a udcsit dataset; choose another -o")

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the dataset directory for one build, and recover from any interrupted build."""
        self.validate_directory()
        directory_existed = self.directory.exists()
        self._root.mkdir(parents=True, exist_ok=True)
        with self._acquire_lock(), set_error_filename(self.directory):
            shutil.rmtree(self.scratch_directory, ignore_errors=True)
            finish_switch(self.directory)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch_directory, ignore_errors=True)
                # A build that fails before it writes any file leaves no directory behind.
                has_files = any(path.is_file() and path.stem != "lock" for path in self.directory.rglob("*"))
                if not has_files:
                    created_directory = self._root if directory_existed else self.directory
                    shutil.rmtree(created_directory, ignore_errors=True)

    def _acquire_lock(self) -> filelock.AcquireReturnProxy:
        lock = create_directory_lock(self._root)
        try:
            return lock.acquire(blocking=False)
        except filelock.Timeout:
            message = (
                f"{self.directory}: another build is writing to this directory; wait for it, or choose another -o."
            )
            if isinstance(lock, filelock.SoftFileLock):
                message += f" If no build is running, delete {lock.lock_file}"
            raise UdcsitError(message) from None

    def open_stored_dataset(self, progress: bool = False) -> StoredDataset | None:
        """Open the stored dataset, if any. A shard is hashed unless its stat fingerprint is that of the last commit."""
        if not (self.directory / MANIFEST_FILENAME).exists():
            return None
        manifest = Manifest.from_directory(self.directory)
        fingerprint_file = self._root / _VERIFIED_SHARDS_FILENAME
        verified_fingerprints = set(fingerprint_file.read_bytes().split()) if fingerprint_file.exists() else set()

        def is_verified(shard: Shard) -> bool:
            path = self.directory / shard.path
            return path.exists() and compute_stat_fingerprint(path).encode() in verified_fingerprints

        unverified_shards = [shard for shard in manifest.iterate_shards() if not is_verified(shard)]
        corrupt_shards = find_corrupt_shards(self.directory, unverified_shards, progress)
        return open_dataset(Revision(self.directory, manifest), corrupt_shards.keys())

    def record_verified_shards(self, shards: Iterable[Shard]) -> None:
        """Record the stat fingerprints of `shards`, so that the next build does not hash them."""
        fingerprints = [compute_stat_fingerprint(self.directory / shard.path) for shard in shards]
        write_file(self._root / _VERIFIED_SHARDS_FILENAME, "\n".join(fingerprints))

    def clear_verified_shards(self) -> None:
        """Make the next build hash every shard, since corruption need not change a file's timestamps."""
        with suppress(OSError):
            (self._root / _VERIFIED_SHARDS_FILENAME).unlink()

    def read_index(self) -> WorkspaceIndex:
        """Read the index. A missing or invalid file gives an empty index."""
        try:
            return WorkspaceIndex.model_validate_json((self._root / _INDEX_FILENAME).read_bytes())
        except OSError, ValueError:
            return WorkspaceIndex()

    def write_index(self, index: WorkspaceIndex) -> None:
        """Replace the stored index."""
        write_file(self._root / _INDEX_FILENAME, index.model_dump_json())

    def get_checkpoint_path(self, shard: Shard) -> Path:
        """Return the path of the checkpoint of a staged shard."""
        return self.staging_directory / f"{shard.path.replace('/', '-')}.receipt"

    def read_checkpoints(self, paths: Iterable[Path] | None = None) -> list[ShardCheckpoint]:
        """Read the checkpoints at `paths`, or all checkpoints. Skip those whose shard is missing or has changed."""
        if paths is None:
            paths = sorted(self.staging_directory.glob("*.receipt"))
        checkpoints = (ShardCheckpoint.from_file(path, (self.staging_directory, self.directory)) for path in paths)
        return [checkpoint for checkpoint in checkpoints if checkpoint]

    def write_alignment_failure(self, job_key: str, failure: AlignmentFailureRecord) -> None:
        """Record the alignment failure of a job, so that the job is not repeated."""
        write_file(self._get_alignment_failure_path(job_key), failure.model_dump_json())

    def read_alignment_failures(self) -> dict[str, AlignmentFailureRecord]:
        """Read the recorded alignment failures by job key, from oldest to newest."""
        paths = self._root.glob(f"{_ALIGNMENT_FAILURE_DIRECTORY}/*.json")
        failures = {}
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
            with suppress(ValueError):  # A power failure may have truncated the file.
                failures[path.stem] = AlignmentFailureRecord.model_validate_json(path.read_bytes())
        return failures

    def _get_alignment_failure_path(self, job_key: str) -> Path:
        return self._root / _ALIGNMENT_FAILURE_DIRECTORY / f"{job_key}.json"

    def write_review_images(self, image_key: str, images: ReviewImages) -> None:
        """Store the review images of an excluded pair.

        `image_key` is normally the pair's source hash, which stays the same if the pair moves to another split.
        """
        write_file(self._get_review_image_path(image_key), images.model_dump_json())

    def read_review_images(self, image_key: str) -> ReviewImages | None:
        """Read the review images of an excluded pair, or return None if they are missing or invalid."""
        try:
            return ReviewImages.model_validate_json(self._get_review_image_path(image_key).read_bytes())
        except OSError, ValueError:
            return None

    def _get_review_image_path(self, image_key: str) -> Path:
        return self._root / _REVIEW_IMAGE_DIRECTORY / f"{compute_digest(image_key)}.json"

    def remove_unused_files(self, failed_pair_ids: Collection[str], image_keys: Collection[str]) -> None:
        """Remove the files that a finished build no longer needs.

        Args:
            failed_pair_ids: The pairs whose alignment failures are kept.
            image_keys: The keys of the review images that are kept.
        """
        retained_image_paths = {self._get_review_image_path(image_key) for image_key in image_keys}
        for path in self._root.glob(f"{_REVIEW_IMAGE_DIRECTORY}/*.json"):
            if path not in retained_image_paths:
                path.unlink()
        for job_key, failure in self.read_alignment_failures().items():
            if failure.id not in failed_pair_ids:
                self._get_alignment_failure_path(job_key).unlink()
        for path in self._root.iterdir():
            if path.name not in _PERSISTENT_NAMES:
                remove_path(path)


def remove_path(path: Path) -> None:
    """Remove a file, or as much of a directory tree as possible."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink()
