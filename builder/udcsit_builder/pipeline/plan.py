"""The plan stage: partitioning the pairs into shards, and finding which of those shards exist already."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import SPLITS
from udcsit_datasets.format.schema import SplitSchema, unify_schemas

from ..alignment.crop import Size
from ..storage.reader import StoredRow, StoredShard
from ..storage.writer import compute_rows_per_shard, group_ids_into_shards
from .context import BuildCache
from .detect_settings import ConfiguredPairs
from .execution import ShardTask
from .jobs import BuildRowJob, CopyRowJob, RowJob
from .pair import PlannedPair
from .reconcile import Reconciliation

logger = logging.getLogger("udcsit")


@dataclass(frozen=True)
class PlannedShard:
    """A shard that the dataset is to have."""

    task: ShardTask
    pairs: Sequence[PlannedPair]
    """The pair of each job of `task`."""
    stored: StoredShard | None
    """The written shard, or None if `task` has yet to run."""


@dataclass(frozen=True)
class Plan(Reconciliation):
    """A reconciliation whose pairs include the known alignment failures, and are partitioned into shards."""

    shards: Sequence[PlannedShard]

    @property
    def pending_tasks(self) -> list[ShardTask]:
        """The tasks of the shards that have not been written."""
        return [shard.task for shard in self.shards if shard.stored is None]

    def get_existing_rows(self) -> dict[PlannedPair, StoredRow]:
        """Return the row of each pair that is to be stored and has one, preferably that in its planned shard."""
        rows = {pair: pair.row for pair in self.pairs if pair.row and not pair.is_excluded}
        for shard in self.shards:
            if shard.stored:
                rows.update(zip(shard.pairs, shard.stored.rows, strict=True))
        return rows


def create_plan(configured: ConfiguredPairs, cache: BuildCache, compact: bool) -> Plan:
    """Assign a job and a shard to each pair, reusing the rows, shards and alignment failures in `cache`.

    Raises:
        UdcsitError: If the frames of the pairs do not fit into one dataset.
    """
    reconciliation = configured.reconciliation
    pairs = []
    jobs = {}
    schemas = {}
    for pair in reconciliation.pairs:
        job_key = configured.job_keys.get(pair, "")
        if job_key in cache.alignment_failures:
            pair = replace(pair, result=replace(pair.result, alignment_failure=cache.alignment_failures[job_key]))
        pairs.append(pair)
        if pair.is_excluded:
            continue
        row = pair.row or cache.staged_rows.get(job_key)
        if row:
            jobs[pair] = RowJob(pair.id, pair.labels, row.key, CopyRowJob.from_row(row))
            schema = row.shard.schema
        else:
            jobs[pair] = RowJob(pair.id, pair.labels, job_key, configured.build_jobs[pair])
            schema = configured.build_jobs[pair].schema
        schemas[pair] = replace(schema, fixed_size=True, compact=compact)

    shards = _partition_pairs(pairs, jobs, _get_split_schemas(schemas, jobs), cache)
    plan = Plan(
        pairs=pairs,
        removed_pairs=reconciliation.removed_pairs,
        pending_annotations=reconciliation.pending_annotations,
        subsets=reconciliation.subsets,
        remarks=reconciliation.remarks,
        shards=shards,
    )
    logger.info("plan: %d rows in %d shards, %d shards to write", len(jobs), len(shards), len(plan.pending_tasks))
    return plan


def _partition_pairs(
    pairs: Sequence[PlannedPair],
    jobs: Mapping[PlannedPair, RowJob],
    split_schemas: Mapping[str, SplitSchema],
    cache: BuildCache,
) -> list[PlannedShard]:
    """Return the shards of all splits, each with the cached shard that has the same rows, if there is one."""
    cached_shards = {_get_shard_key(shard.split, shard.schema, shard.rows): shard for shard in cache.shards}
    # Excluded pairs count in the partition, so that dropping a pair moves no other pair to a different shard.
    pairs_by_split: dict[str, dict[str, PlannedPair]] = defaultdict(dict)
    for pair in pairs:
        pairs_by_split[pair.split][pair.id] = pair
    shards = []
    for split, schema in split_schemas.items():
        pairs_by_id = pairs_by_split[split]
        for pair_ids in group_ids_into_shards(pairs_by_id, compute_rows_per_shard(schema)):
            shard_pairs = [pairs_by_id[pair_id] for pair_id in pair_ids if pairs_by_id[pair_id] in jobs]
            if shard_pairs:
                task = ShardTask(split, schema, [jobs[pair] for pair in shard_pairs])
                cached_shard = cached_shards.get(_get_shard_key(split, schema, task.jobs))
                shards.append(PlannedShard(task, shard_pairs, cached_shard))
    return shards


def _get_shard_key(split: str, schema: SplitSchema, rows: Iterable[RowJob | StoredRow]) -> Hashable:
    """Return a key that is equal for shards that have the same bytes."""
    return split, schema, tuple((row.key, *row.labels.values()) for row in rows)


def _get_split_schemas(
    schemas: Mapping[PlannedPair, SplitSchema], jobs: Mapping[PlannedPair, RowJob]
) -> dict[str, SplitSchema]:
    """Return the schema of each split. Raise UdcsitError if the pairs do not fit into one dataset."""
    if mismatch := _describe_mismatch(schemas, lambda schema: (schema.shape[0], schema.dtype, schema.has_mask)):
        raise UdcsitError(f"{mismatch}. Convert the files to one type and channel count, or build separate datasets")
    split_schemas = {}
    for split in SPLITS:
        pair_schemas = {pair: schema for pair, schema in schemas.items() if pair.split == split}
        if mismatch := _describe_mismatch(pair_schemas, lambda schema: schema):
            raise UdcsitError(f"{mismatch}. {_suggest_common_size(schemas, jobs)}")
        if pair_schemas:
            split_schemas[split] = next(iter(pair_schemas.values()))
    return unify_schemas(split_schemas)


def _describe_mismatch(
    schemas: Mapping[PlannedPair, SplitSchema], get_key: Callable[[SplitSchema], object]
) -> str | None:
    """Name a pair whose key differs from the most common one, or return None if all have the same."""
    key_counts = Counter(map(get_key, schemas.values()))
    if len(key_counts) < 2:
        return None
    common_key, _ = key_counts.most_common(1)[0]
    typical = next(pair for pair, schema in schemas.items() if get_key(schema) == common_key)
    outlier = next(pair for pair, schema in schemas.items() if get_key(schema) != common_key)
    return (
        f"{outlier.location}: it gives {_describe_schema(schemas[outlier])}, "
        f"and {typical.location} gives {_describe_schema(schemas[typical])}"
    )


def _describe_schema(schema: SplitSchema) -> str:
    description = f"{schema.dtype} frames of shape {schema.shape}"
    if schema.has_mask:
        description += " with masks"
    if not schema.has_gt:
        description += " and no GT"
    return description


def _suggest_common_size(schemas: Mapping[PlannedPair, SplitSchema], jobs: Mapping[PlannedPair, RowJob]) -> str:
    """Return advice, with the options that give each split one frame size if any do."""
    # --crop applies to every pair that has files, in any split. The other pairs keep their stored size.
    full_sizes = {pair: _get_uncropped_size(jobs[pair], schema) for pair, schema in schemas.items() if pair.source}
    croppable_splits = {pair.split for pair in full_sizes}
    fixed_sizes = {(pair.split, schema.shape[1:]) for pair, schema in schemas.items() if not pair.source}
    required_sizes = {size for split, size in fixed_sizes if split in croppable_splits}
    has_one_size_per_split = len(fixed_sizes) == len({split for split, _ in fixed_sizes})
    if full_sizes and has_one_size_per_split and len(required_sizes) <= 1:
        for align_option in ("", "--align none "):
            margins = {pair: 0 if align_option else _get_search_margin(pair) for pair in full_sizes}
            max_height = min(size[0] - margins[pair] for pair, size in full_sizes.items())
            max_width = min(size[1] - margins[pair] for pair, size in full_sizes.items())
            height, width = next(iter(required_sizes), (max_height, max_width))
            if 0 < height <= max_height and 0 < width <= max_width:
                return f"Give one size with {align_option}--crop {height}x{width}, or build separate datasets"
    return (
        "A stored pair changes its size only if its files are a source, "
        "so give those too, with --crop, or build separate datasets"
    )


def _get_uncropped_size(job: RowJob, schema: SplitSchema) -> Size:
    """Return the size before cropping or, if the files' headers have not been read, the stored size."""
    return job.operation.uncropped_size if isinstance(job.operation, BuildRowJob) else schema.shape[1:]


def _get_search_margin(pair: PlannedPair) -> int:
    """Return the number of pixels by which the search for a shift reduces the largest height and width for --crop."""
    settings = pair.origin.settings
    is_aligned = pair.source and pair.source.gt and settings.align != "none"
    return 2 * settings.max_shift if is_aligned else 0
