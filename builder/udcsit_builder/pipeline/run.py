"""The order of a build's stages, and the execute stage, which writes the shards of a plan."""

import logging
from dataclasses import replace

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.files import validate_free_space
from udcsit_datasets.io.progress import track_progress

from ..concurrency import raise_allocator_thresholds
from .commit import commit_plan
from .context import BuildContext, open_context
from .detect_settings import ConfiguredPairs, detect_measured_shifts, detect_settings
from .execution import ShardTask
from .jobs import BuildRowJob, CopyRowJob, RowJob
from .plan import Plan, create_plan
from .reconcile import reconcile_pairs
from .request import BuildRequest
from .scan import ScanResult, scan_sources
from .summary import ExecutionResult, Summary, create_summary
from .validate import validate_executed_plan, validate_output_dataset, validate_plan, validate_reconciliation

logger = logging.getLogger("udcsit")

_MAX_WRITE_PASSES = 2
"""Alignment failures in the first pass can empty a split, which can change the schema of the others. The second pass
then copies their rows into new shards, and so causes no further failures."""
_SHARD_SIZE_MARGIN = 1.02
_RECLAIMED_SPOOL_FRACTION = 0.95


def run_pipeline(request: BuildRequest) -> Summary:
    """Run a build, or with `request.dry_run` only the stages up to the validation of its plan."""
    raise_allocator_thresholds()
    with open_context(request) as context:
        validate_output_dataset(context)
        scan = scan_sources(context)

        reconciliation = reconcile_pairs(scan, request)
        context.save_file_hashes()
        validate_reconciliation(reconciliation, context)

        configured = detect_settings(reconciliation, context)

        plan = create_plan(configured, context.cache, scan.compact)

        remarks = validate_plan(plan, context)
        if request.dry_run:
            return create_summary(request.output, None, ExecutionResult(plan, plan, len(plan.pending_tasks)), remarks)

        result = _execute_plan(plan, configured, scan, context)
        result = _rebuild_shifted_pairs(result, configured, scan, context)
        result = _record_source_hashes(result, context)
        remarks = validate_executed_plan(result.final_plan, context)

        manifest = commit_plan(result.final_plan, context)
        return create_summary(request.output, manifest, result, remarks)


def _execute_plan(plan: Plan, configured: ConfiguredPairs, scan: ScanResult, context: BuildContext) -> ExecutionResult:
    """Write the pending shards of `plan`, and update the plan with those shards and with the alignment failures."""
    updated_plan = plan
    written_shard_count = 0
    for _ in range(_MAX_WRITE_PASSES):
        tasks = updated_plan.pending_tasks
        if not tasks:
            break
        _write_shards(tasks, scan, context)
        written_shard_count += len(tasks)
        updated_plan = create_plan(configured, context.cache, scan.compact)
    if updated_plan.pending_tasks:
        raise _create_staging_error(context)
    failure_count = sum(bool(pair.result.alignment_failure) for pair in updated_plan.pairs)
    logger.info("execute: %d shards written, %d alignment failures", written_shard_count, failure_count)
    return ExecutionResult(plan, updated_plan, written_shard_count)


def _rebuild_shifted_pairs(
    result: ExecutionResult, configured: ConfiguredPairs, scan: ScanResult, context: BuildContext
) -> ExecutionResult:
    """Plan and execute a second time if pairs that were built uncropped have shifts that the sample missed.

    One repetition suffices: the affected pairs are then cropped, and the rows of all others are unchanged.
    """
    if context.request.is_repair_only:
        return result
    reconciliation = detect_measured_shifts(configured, result.final_plan.get_existing_rows())
    if reconciliation is None:
        return result
    reconfigured = detect_settings(reconciliation, context)
    plan = create_plan(reconfigured, context.cache, scan.compact)
    new_result = _execute_plan(plan, reconfigured, scan, context)
    return replace(new_result, written_shard_count=result.written_shard_count + new_result.written_shard_count)


def _write_shards(tasks: list[ShardTask], scan: ScanResult, context: BuildContext) -> None:
    """Run `tasks`, and add their shards and alignment failures to the build cache."""
    workspace = context.workspace
    execution = context.request.execution
    # A spooled frame is deleted when its row has been written, which frees its space.
    reclaimed_bytes = _RECLAIMED_SPOOL_FRACTION * context.spools.measure_disk_usage()
    validate_free_space(
        workspace.directory, _SHARD_SIZE_MARGIN * sum(task.estimated_bytes for task in tasks) - reclaimed_bytes
    )
    jobs = [job for task in tasks for job in task.jobs]
    copied_shards = {
        (job.operation.directory, job.operation.shard) for job in jobs if isinstance(job.operation, CopyRowJob)
    }
    for revision in scan.source_revisions:
        revision.fetch_shards(shard for directory, shard in copied_shards if directory == revision.directory)

    def finish_job(job: RowJob) -> None:
        if isinstance(job.operation, BuildRowJob):
            context.spools.release_pair(job.operation.source_pair)
        advance(1)

    with track_progress("Building", len(jobs), execution.progress) as advance:
        task_results = execution.run_tasks([(task, workspace) for task in tasks], finish_job)
    checkpoint_paths = [path for path in task_results if path]
    checkpoints = workspace.read_checkpoints(checkpoint_paths)
    if len(checkpoints) < len(checkpoint_paths):
        raise _create_staging_error(context)
    context.cache.add_results(checkpoints)


def _create_staging_error(context: BuildContext) -> UdcsitError:
    staging_directory = context.workspace.staging_directory
    return UdcsitError(f"{staging_directory}: a shard has changed since it was written; run the same command again")


def _record_source_hashes(result: ExecutionResult, context: BuildContext) -> ExecutionResult:
    """Set the source hash of each pair that has files and lacks one. Most files were hashed as they were read."""
    plan = result.final_plan
    hasher = context.hasher
    hasher.hashes |= context.cache.file_hashes
    hasher.hash_files(file for pair in plan.pairs if pair.source for file in pair.source.source_files)
    updated = {
        pair: replace(pair, source_hash=pair.source.compute_source_hash(hasher.hashes))
        for pair in plan.pairs
        if pair.source and not pair.source_hash
    }
    pairs = [updated.get(pair, pair) for pair in plan.pairs]
    shards = [replace(shard, pairs=[updated.get(pair, pair) for pair in shard.pairs]) for shard in plan.shards]
    return replace(result, final_plan=replace(plan, pairs=pairs, shards=shards))
