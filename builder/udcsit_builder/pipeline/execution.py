"""The execution of shard tasks on threads, on processes or on a Dask cluster. All three write identical bytes."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.schema import SplitSchema, build_arrow_schema, is_compact
from udcsit_datasets.image.filters import disable_opencv_threading
from udcsit_datasets.io.compression import compress_frame
from udcsit_datasets.io.resources import count_usable_cores
from udcsit_datasets.io.shards import map_shard

from ..sources.archives.spooled_frames import compress_reusing_spool
from ..sources.model import MAX_REPORTED_ERRORS, BadFilesError, compute_file_hash
from ..storage.checkpoints import AlignmentFailureRecord, ShardCheckpoint
from ..storage.previews import FRAME_COLUMNS, build_metadata_table, render_review_images, to_metadata_row
from ..storage.reader import StoredShard
from ..storage.workspace import Workspace
from ..storage.writer import ShardWriter, compute_rows_per_batch
from .jobs import BuildRowJob, CopyRowJob, RowJob
from .rows import BuiltRow, build_row, copy_row

_ESTIMATED_COMPRESSION_RATIO = 2.5
"""Real raw frames give about 3. If the disk fills up nevertheless, the build stops and can be resumed."""
_MAX_SMALL_ROW_BYTES = 4 * 2**20
_MIN_SMALL_ROWS_FOR_PROCESSES = 600

type WorkItem = tuple[ShardTask, Workspace]
type RowCallback = Callable[[RowJob], None]


@dataclass(frozen=True)
class ShardTask:
    """The jobs that produce the rows of one shard, in row order."""

    split: str
    schema: SplitSchema
    jobs: Sequence[RowJob]

    @property
    def estimated_bytes(self) -> int:
        """The estimated size of the shard, in bytes."""
        compression_ratio = _ESTIMATED_COMPRESSION_RATIO if self.schema.compact else 1
        return round(len(self.jobs) * self.schema.row_bytes / compression_ratio)


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that control how a build runs. None of them affects the stored bytes.

    Attributes:
        workers: The number of threads or processes. None means one per core.
        scheduler: The address of a Dask scheduler. None runs the tasks locally.
        progress: Whether to show progress on stderr.
    """

    workers: int | None = None
    scheduler: str | None = None
    progress: bool = False

    def run_tasks(self, work_items: list[WorkItem], on_row_done: RowCallback) -> list[Path | None]:
        """Stage each task's shard, and return the results of `write_shard` in the order of `work_items`.

        `on_row_done` is called in this process for each job: immediately on threads, and otherwise once the job's
        shard is complete.
        """
        if self.scheduler:
            return _run_on_cluster(work_items, self.scheduler, on_row_done)
        worker_count = self.workers or count_usable_cores()
        # Work on large frames mostly runs without the GIL, so threads suffice. Work on small frames mostly holds it.
        small_row_count = sum(len(task.jobs) for task, _ in work_items if task.schema.row_bytes < _MAX_SMALL_ROW_BYTES)
        if worker_count > 1 and small_row_count >= _MIN_SMALL_ROWS_FOR_PROCESSES:
            return _run_on_processes(work_items, min(worker_count, len(work_items)), on_row_done)
        return _run_on_threads(work_items, worker_count, on_row_done)


def _run_on_threads(work_items: list[WorkItem], worker_count: int, on_row_done: RowCallback) -> list[Path | None]:
    """Write several shards concurrently. They share one pool of row threads, so even one shard uses every core."""
    stop_event = threading.Event()
    shard_thread_count = min(worker_count, len(work_items))
    buffer_size = max(2, math.ceil(worker_count / shard_thread_count))

    def report_row(job: RowJob) -> None:
        if stop_event.is_set():
            raise InterruptedError
        on_row_done(job)

    with (
        disable_opencv_threading(),
        ThreadPoolExecutor(worker_count) as row_executor,
        ThreadPoolExecutor(shard_thread_count) as shard_executor,
    ):

        def write_on_thread(work_item: WorkItem) -> Path | None:
            return write_shard(*work_item, row_executor if worker_count > 1 else None, buffer_size, report_row)

        try:
            return _gather_results(shard_executor, write_on_thread, work_items)
        finally:
            stop_event.set()
            shard_executor.shutdown(cancel_futures=True)


def _run_on_processes(work_items: list[WorkItem], worker_count: int, on_row_done: RowCallback) -> list[Path | None]:
    import loky  # unlike multiprocessing, it is safe in a threaded process and does not re-run the user's script

    executor = loky.ProcessPoolExecutor(worker_count, env={"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"})
    try:
        # Ctrl-C signals every process. Workers inherit the ignored SIGINT at startup, so only this process handles it.
        with _ignore_sigint():
            executor.submit(int)  # a no-op that starts the workers
        return _gather_results(executor, _write_shard_on_worker, work_items, on_row_done)
    except BrokenExecutor:
        raise UdcsitError("a worker died, possibly out of memory; run the same command to resume") from None
    finally:
        executor.shutdown(kill_workers=True)


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    """Ignore SIGINT until the context exits. This is a no-op outside the main thread, which alone may set handlers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _run_on_cluster(work_items: list[WorkItem], scheduler: str, on_row_done: RowCallback) -> list[Path | None]:
    try:
        import distributed
    except ModuleNotFoundError:
        raise UdcsitError("--scheduler requires Dask; install udcsit-datasets[dask]") from None
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UdcsitError(f"{scheduler}: cannot connect to a Dask scheduler ({error}); check --scheduler") from None
    with client:
        try:
            return _gather_results(client.get_executor(pure=False), _write_shard_on_worker, work_items, on_row_done)
        except distributed.KilledWorker:
            raise UdcsitError(f"{scheduler}: workers died repeatedly; run the same command to resume") from None


def _gather_results(
    executor: Executor,
    write_function: Callable[[WorkItem], Path | None],
    work_items: list[WorkItem],
    on_row_done: RowCallback | None = None,
) -> list[Path | None]:
    """Submit every work item, and return the results in order. `on_row_done` receives a completed shard's jobs.

    Errors about source files are collected, up to a limit, and raised together. Any other error is raised
    immediately. The caller must cancel the pending tasks.
    """
    file_errors: list[str] = []
    tasks_by_future = {executor.submit(write_function, (task, workspace)): task for task, workspace in work_items}
    for future in as_completed(tasks_by_future):
        try:
            future.result()
        except BadFilesError as error:
            file_errors += error.args
            if len(file_errors) >= MAX_REPORTED_ERRORS:
                break
            continue
        if on_row_done:
            for job in tasks_by_future[future].jobs:
                on_row_done(job)
    if file_errors:
        raise BadFilesError(*file_errors)
    return [future.result() for future in tasks_by_future]


def _write_shard_on_worker(work_item: WorkItem) -> Path | None:
    """Write a shard in another process, which may be on another machine."""
    task, workspace = work_item
    if not workspace.scratch_directory.parent.is_dir():
        raise UdcsitError(f"{workspace.directory}: a worker cannot access this directory; pass an -o on shared storage")
    return write_shard(task, workspace)


def write_shard(
    task: ShardTask,
    workspace: Workspace,
    row_executor: Executor | None = None,
    buffer_size: int = 1,
    on_row_done: RowCallback | None = None,
) -> Path | None:
    """Write the shard of `task` to the staging directory. Threads, processes and Dask workers all run this.

    Args:
        task: The jobs to run.
        workspace: The output dataset's workspace.
        row_executor: Runs the jobs in parallel. None runs them in the calling thread.
        buffer_size: The maximum number of jobs that are pending in `row_executor`.
        on_row_done: Called with each job, once its row is consumed or its alignment failure is recorded.

    Returns:
        The path of the shard's checkpoint, or None if every pair failed alignment.
    """
    return _ShardBuilder(task, workspace).stage_shard(row_executor, buffer_size, on_row_done)


class _ShardBuilder:
    """The state that accumulates while one task's shard is written."""

    def __init__(self, task: ShardTask, workspace: Workspace) -> None:
        self._task = task
        self._workspace = workspace
        self._map_source_shard = cache(map_shard)
        self._job_keys: list[str] = []
        self._metadata_rows: list[dict[str, Any]] = []
        self._file_hashes: dict[str, str] = {}
        self._file_errors: list[str] = []

    def stage_shard(
        self, row_executor: Executor | None, buffer_size: int, on_row_done: RowCallback | None
    ) -> Path | None:
        """Run the jobs, and write the shard and its checkpoint. See `write_shard`."""
        task = self._task
        workspace = self._workspace
        rows = self._generate_rows(row_executor, buffer_size, on_row_done)
        with ShardWriter(workspace.scratch_directory, build_arrow_schema(task.schema)) as writer:
            while batch := list(islice(rows, compute_rows_per_batch(task.schema))):
                writer.write_rows(batch)
                batch.clear()  # frees the frames before the next rows are awaited
            if self._file_errors:
                raise BadFilesError(*self._file_errors)
            if not self._job_keys:
                return None
            shard = writer.finalize_shard(workspace.staging_directory, f"{task.split}/pairs")
        metadata_table = build_metadata_table(self._metadata_rows, task.schema)
        stored_shard = StoredShard(
            workspace.staging_directory, shard, task.schema, metadata_table, job_keys=self._job_keys
        )
        path = workspace.get_checkpoint_path(shard)
        ShardCheckpoint(stored_shard, self._file_hashes).write_file(path)
        return path

    def _generate_rows(
        self, row_executor: Executor | None, buffer_size: int, on_row_done: RowCallback | None
    ) -> Iterator[dict[str, Any]]:
        """Yield the column values of each row to store, in job order, and record each alignment failure.

        After an error about a source file, no more rows are yielded. The remaining jobs still run, so that one build
        reports every invalid file.
        """
        jobs = self._task.jobs
        rows = (
            row_executor.map(self._run_job, jobs, buffersize=buffer_size) if row_executor else map(self._run_job, jobs)
        )
        for job, row in zip(jobs, rows, strict=True):
            if self._file_errors or row is None:
                continue
            if row.alignment_failure:
                self._record_alignment_failure(job, row)
            else:
                values = {**row.values, "id": job.id, **job.labels}
                self._job_keys.append(job.key)
                self._metadata_rows.append(to_metadata_row(values, row.jpegs))
                yield values
            if on_row_done:
                on_row_done(job)

    def _record_alignment_failure(self, job: RowJob, row: BuiltRow) -> None:
        """Save the exclusion reason, and the previews that the report shows for the excluded pair."""
        assert isinstance(job.operation, BuildRowJob) and row.alignment_failure
        source_hash = job.operation.source_pair.compute_source_hash(self._file_hashes)
        self._workspace.write_review_images(source_hash, render_review_images(row.values, row.jpegs))
        self._workspace.write_alignment_failure(
            job.key, AlignmentFailureRecord(id=job.id, reason=row.alignment_failure)
        )

    def _run_job(self, job: RowJob) -> BuiltRow | None:
        """Return the row of `job` with its frames in their stored form, or None if a source file is invalid."""
        row = self._copy_row(job.operation) if isinstance(job.operation, CopyRowJob) else self._build_row(job.operation)
        if row is None or row.alignment_failure or not self._task.schema.compact:
            return row
        return replace(row, values=row.values | self._compress_frames(job.operation, row))

    def _copy_row(self, copy_job: CopyRowJob) -> BuiltRow:
        table = self._map_source_shard(copy_job.directory, copy_job.shard, False)
        return copy_row(copy_job, table)

    def _build_row(self, build_job: BuildRowJob) -> BuiltRow | None:
        try:
            row = build_row(build_job)
        except UdcsitError as error:
            self._file_errors.extend(error.args)
            return None
        # Hashing now, while the files are in the page cache, saves a separate pass over them.
        self._file_hashes.update(
            {
                source_file.stat_fingerprint: compute_file_hash(source_file)
                for source_file in build_job.source_pair.source_files
            }
        )
        return row

    def _compress_frames(self, row_job: CopyRowJob | BuildRowJob, row: BuiltRow) -> dict[str, Any]:
        """Return the compact value of each frame column of `row`, reusing the source's if it is already compact."""
        frames = {name: row.values[name] for name in FRAME_COLUMNS if name in row.values}
        if isinstance(row_job, BuildRowJob):
            pair = row_job.source_pair
            readers = {"gt": pair.gt, "lq": pair.lq}
            return {
                name: compress_reusing_spool(reader.source_file, frames[name])
                for name, reader in readers.items()
                if reader
            }
        table = self._map_source_shard(row_job.directory, row_job.shard, False)
        if is_compact(table.field("lq").type):
            return table.select(list(frames)).slice(row_job.index, 1).to_pylist()[0]
        return {name: compress_frame(frame) for name, frame in frames.items()}
