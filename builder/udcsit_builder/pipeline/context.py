"""The resources that the stages of one build share, including the results that earlier runs have cached."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.revisions import Revision

from ..concurrency import map_on_threads
from ..sources.archives.spools import SpoolManager
from ..sources.model import SourceFile, compute_file_hash
from ..storage.checkpoints import ShardCheckpoint
from ..storage.reader import StoredDataset, StoredRow
from ..storage.workspace import Workspace, WorkspaceIndex
from .request import BuildRequest

_MAX_FILES_WITHOUT_PROGRESS = 50


class FileHasher:
    """A cache of the hashes of source files.

    Attributes:
        hashes: The known hashes, by stat fingerprint.
        requested_fingerprints: The stat fingerprints of the files whose hashes this build has requested.
    """

    def __init__(self, hashes: Mapping[str, str], progress: bool) -> None:
        self.hashes = dict(hashes)
        self.requested_fingerprints: set[str] = set()
        self._progress = progress

    def hash_files(self, files: Iterable[SourceFile]) -> None:
        """Add the hashes of `files` to `hashes`, reading only the files whose hash is unknown."""
        requested = {file.stat_fingerprint: file for file in files if not file.known_hash}
        self.requested_fingerprints |= requested.keys()
        unhashed = [file for file in requested.values() if file.stat_fingerprint not in self.hashes]
        show_progress = self._progress and len(unhashed) > _MAX_FILES_WITHOUT_PROGRESS
        with track_progress("Reading the files", len(unhashed), show_progress) as advance:
            for file, file_hash in zip(unhashed, map_on_threads(compute_file_hash, unhashed), strict=True):
                self.hashes[file.stat_fingerprint] = file_hash
                advance(1)


class BuildCache:
    """The results that a plan can reuse, from the output dataset, from interrupted builds and from this one.

    Attributes:
        shards: The dataset's reusable shards, and the staged shards.
        staged_rows: The rows of the staged shards, by job key.
        alignment_failures: The reason for each recorded alignment failure, by job key.
        file_hashes: The hashes of the files that the staged shards were built from, by stat fingerprint.
    """

    def __init__(self, workspace: Workspace, dataset: StoredDataset | None) -> None:
        self._workspace = workspace
        self.shards = [shard for shard in dataset.shards if shard.is_reusable] if dataset else []
        self.staged_rows: dict[str, StoredRow] = {}
        self.alignment_failures: dict[str, str] = {}
        self.file_hashes: dict[str, str] = {}
        self.add_results(workspace.read_checkpoints())

    def add_results(self, checkpoints: Iterable[ShardCheckpoint]) -> None:
        """Add the shards of `checkpoints`, and read the workspace's alignment failures again."""
        for checkpoint in checkpoints:
            self.shards.append(checkpoint.stored_shard)
            self.staged_rows |= {row.key: row for row in checkpoint.stored_shard.rows}
            self.file_hashes |= checkpoint.file_hashes
        self.alignment_failures = {
            key: failure.reason for key, failure in self._workspace.read_alignment_failures().items()
        }

    def has_result(self, job_key: str) -> bool:
        """Return whether the job has already produced a row or an alignment failure."""
        return job_key in self.staged_rows or job_key in self.alignment_failures


@dataclass(frozen=True)
class BuildContext:
    """A build's request, and the open resources of its output directory."""

    request: BuildRequest
    workspace: Workspace
    dataset: StoredDataset | None
    """The output dataset before the build, if it exists."""
    index: WorkspaceIndex
    """The workspace's index before the build."""
    spools: SpoolManager
    hasher: FileHasher
    cache: BuildCache

    def save_file_hashes(self) -> None:
        """Save the hashes in an existing dataset's index, so that a retry with --replace reads no file again."""
        if self.dataset and not self.request.dry_run:
            self.workspace.write_index(self.index.model_copy(update={"file_hashes": self.hasher.hashes}))


@contextmanager
def open_context(request: BuildRequest) -> Iterator[BuildContext]:
    """Lock the output directory, and open its dataset and caches. A dry run neither locks nor changes it."""
    workspace = Workspace(request.output)
    if request.dry_run:
        workspace.validate_directory()
        # Archive listings go to a temporary directory, which starts with links to those of the dataset.
        with tempfile.TemporaryDirectory() as spool_directory:
            if workspace.spool_directory.is_dir():
                shutil.copytree(
                    workspace.spool_directory, spool_directory, copy_function=os.symlink, dirs_exist_ok=True
                )
            yield _create_context(request, workspace, Path(spool_directory))
    else:
        with workspace.lock_directory():
            yield _create_context(request, workspace, workspace.spool_directory)


def _create_context(request: BuildRequest, workspace: Workspace, spool_directory: Path) -> BuildContext:
    progress = request.execution.progress
    dataset = workspace.open_stored_dataset(progress)
    spools = SpoolManager(spool_directory, progress, is_output_compact(request, dataset))
    index = workspace.read_index()
    hasher = FileHasher(index.file_hashes, progress)
    return BuildContext(request, workspace, dataset, index, spools, hasher, BuildCache(workspace, dataset))


def is_output_compact(
    request: BuildRequest, dataset: StoredDataset | None, source_revisions: Sequence[Revision] = ()
) -> bool:
    """Return whether to store compact frames.

    Unless `request.compact` is set, an existing `dataset` keeps its form, and a new one is compact if it has
    `source_revisions` and all of them are compact.
    """
    if request.compact is not None:
        return request.compact
    if dataset:
        return dataset.revision.manifest.compact
    return bool(source_revisions) and all(revision.manifest.compact for revision in source_revisions)
