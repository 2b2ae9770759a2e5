"""The report of what a build did, or would do in a dry run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from udcsit_datasets.errors import format_truncated_list
from udcsit_datasets.format.ids import get_natural_sort_key
from udcsit_datasets.format.manifest import SPLITS, LeftOut, Manifest
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.labels import LABELS

from ..analysis import flare_maps
from ..sources.saved_dataset import is_unverified
from .jobs import BuildRowJob, CopyRowJob
from .pair import Pair, PairName, PlannedPair
from .plan import Plan
from .reconcile import Reconciliation


@dataclass(frozen=True)
class Changes:
    """The pairs of a build by type of change, as (split, id). One pair may be relabelled, moved and remade at once.

    Attributes:
        added: The pairs that are new to the dataset.
        kept: The pairs that did not change.
        relabelled: The pairs whose labels or scene changed.
        moved: The pairs whose split changed.
        remade: The pairs that were rebuilt from the same files, because their settings or shift changed, or to repair
            them.
        replaced: The pairs that got other pixels or levels, where the sources cannot produce the stored ones again.
        removed: The pairs that no source has, that now fail alignment, or that a source drops without having their
            pixels.
        left_out: The excluded pairs: those that an annotation file drops, and those that fail alignment.
    """

    added: tuple[PairName, ...]
    kept: tuple[PairName, ...]
    relabelled: tuple[PairName, ...]
    moved: tuple[PairName, ...]
    remade: tuple[PairName, ...]
    replaced: tuple[PairName, ...]
    removed: tuple[PairName, ...]
    left_out: tuple[PairName, ...]


@dataclass(frozen=True)
class Summary:
    """The result of `build` and `simulate`. After a dry run, it describes what they would do.

    Attributes:
        output: The dataset's directory.
        manifest: Its `manifest.json`, with the `revision` and the `license`. None after a dry run.
        pairs: The number of stored pairs in each split.
        changes: The pairs by type of change.
        left_out: The excluded pairs, which are recorded but not stored, with the reasons.
        shards_written: The number of pixel shards that were written.
        remarks: Notes and warnings, one line each.
    """

    output: Path
    manifest: Manifest | None
    pairs: dict[str, int]
    changes: Changes
    left_out: list[LeftOut]
    shards_written: int
    remarks: list[str]


@dataclass(frozen=True)
class ExecutionResult:
    """A plan before and after its execution."""

    initial_plan: Plan
    """The plan whose pending tasks show how the new rows were built."""
    final_plan: Plan
    """The plan with the written shards and the alignment failures. In a dry run, it is `initial_plan`."""
    written_shard_count: int


def compute_changes(reconciliation: Reconciliation) -> Changes:
    """Classify the pairs by how they differ from those of the output dataset."""
    added = []
    kept = []
    relabelled = []
    moved = []
    remade = []
    replaced = []
    excluded = []
    removed = list(reconciliation.removed_pairs)
    for pair in reconciliation.pairs:
        previous = pair.previous if pair.was_stored else None
        if pair.is_excluded:
            excluded.append(pair)
            if previous and (pair.discards_pixels or not pair.is_dropped):
                removed.append(previous)
        elif previous is None:
            added.append(pair)
        elif pair.discards_pixels:
            replaced.append(pair)
        else:
            is_relabelled = pair.labels != previous.labels
            is_moved = pair.split != previous.split
            is_remade = pair.row is None or pair.row is not previous.row
            if is_relabelled:
                relabelled.append(pair)
            if is_moved:
                moved.append(pair)
            if is_remade:
                remade.append(pair)
            if not (is_relabelled or is_moved or is_remade):
                kept.append(pair)
    return Changes(
        added=_sort_names(added),
        kept=_sort_names(kept),
        relabelled=_sort_names(relabelled),
        moved=_sort_names(moved),
        remade=_sort_names(remade),
        replaced=_sort_names(replaced),
        removed=_sort_names(removed),
        left_out=_sort_names(excluded),
    )


def _sort_names(pairs: Iterable[Pair]) -> tuple[PairName, ...]:
    names = [pair.name for pair in pairs]
    names.sort(key=lambda name: (SPLITS.index(name.split), get_natural_sort_key(name.id)))
    return tuple(names)


def create_summary(
    output_directory: Path, manifest: Manifest | None, result: ExecutionResult, validation_remarks: Sequence[str]
) -> Summary:
    """Summarize a build. `manifest` is None for a dry run."""
    plan = result.final_plan
    pair_counts: Counter[str] = Counter()
    for shard in plan.shards:
        pair_counts[shard.task.split] += len(shard.pairs)
    changes = compute_changes(plan)
    reasons = {pair.name: pair.exclusion_reason for pair in plan.pairs if pair.exclusion_reason}
    excluded = [LeftOut(id=name.id, split=name.split, reason=reasons[name]) for name in changes.left_out]
    remarks = [
        *_describe_processing(result),
        *plan.remarks,
        *_describe_alignment(plan),
        *_describe_metadata(plan),
        *validation_remarks,
    ]
    return Summary(
        output_directory, manifest, dict(pair_counts), changes, excluded, result.written_shard_count, remarks
    )


def _describe_processing(result: ExecutionResult) -> Iterator[str]:
    """Yield remarks on how the new rows were built, on recomputed maps, and on a change to or from compact frames."""
    tasks = result.initial_plan.pending_tasks
    included_names = {pair.name for pair in result.final_plan.pairs if not pair.is_excluded}
    operations = [job.operation for task in tasks for job in task.jobs if (task.split, job.id) in included_names]
    build_jobs = [operation for operation in operations if isinstance(operation, BuildRowJob)]
    for description, job_count in Counter(map(_describe_job, build_jobs)).items():
        yield f"{job_count} {description}"
    copy_jobs = [operation for operation in operations if isinstance(operation, CopyRowJob)]
    if outdated_count := sum(not job.has_current_maps for job in copy_jobs):
        yield (
            f"{outdated_count} given maps of version {flare_maps.MAPS_VERSION}, computed from the stored pixels; "
            "scores inside flare are comparable only within one version"
        )
    if tasks:
        is_compact = tasks[0].schema.compact
        previous_forms = {pair.row.shard.schema.compact for pair in result.initial_plan.pairs if pair.row}
        is_form_changed = previous_forms != {is_compact} if previous_forms else is_compact
        if is_form_changed:
            yield "frames stored compact" if is_compact else "frames stored as plain arrays"
    if rotated_count := sum(job.is_rotated for job in build_jobs):
        yield f"{rotated_count} rotated by 90° to have the others' shape; previews show them upright"


def _describe_job(job: BuildRowJob) -> str:
    _, height, width = job.schema.shape
    size = f"{height}×{width}"
    settings = job.settings
    if job.source_pair.simulation:
        return f"given simulated inputs at {size}"
    if not job.source_pair.gt:
        return f"stored as inputs only, at {size}"
    if job.shift:
        return f"cropped to {size} at the annotated shift"
    if job.requires_alignment and not job.applies_measured_shift:
        return f"stored uncropped at {size}, since they need no shift"
    if job.requires_alignment:
        method = "paper" if settings.align == "paper" else "dft"
        warp = "" if settings.warp == "none" else f", with the GT resampled ({settings.warp})"
        return f"aligned ({method}) and cropped to {size}{warp}"
    if settings.crop:
        return f"cropped to {size} without aligning"
    return f"stored bit for bit at {size}, and only measured"


def _describe_alignment(plan: Plan) -> Iterator[str]:
    """Yield remarks on the stored pairs that have an alignment failure or an alignment warning."""
    # A pair that comes aligned, or that has an annotated shift, is stored regardless of the aligner's result.
    rows = [row.values for row in plan.get_existing_rows().values() if row.shard.schema.has_gt]
    if ids := [row["id"] for row in rows if row["residual"] is None]:
        yield (
            f"{len(ids)} kept though their frames could not be matched: {format_truncated_list(ids)}; "
            "see `udcsit report`"
        )
    if warnings := [f"{row['id']} ({row['doubt']})" for row in rows if row["doubt"] and row["residual"] is not None]:
        yield f"{len(warnings)} with an alignment warning: {format_truncated_list(warnings, 3)}; see `udcsit report`"


def _describe_metadata(plan: Plan) -> Iterator[str]:
    """Yield remarks on the splits, labels and credits that the user may not expect."""
    pairs = [pair for pair in plan.pairs if not pair.is_excluded]
    new_pairs = [pair for pair in pairs if pair.source and not pair.was_stored]
    if moved_count := sum(pair.default_split not in (None, pair.split) for pair in new_pairs):
        yield f"{moved_count} put in the split that the annotation file gives, not that of their directory"
    if ids := [pair.id for pair in pairs if pair.change.is_replacement and _has_inherited_labels(pair)]:
        yield (
            f"{len(ids)} have the labels of the pairs that they replace: {format_truncated_list(ids)}; "
            "--annotations changes them"
        )
    if ids := [pair.id for pair in pairs if all(pair.labels[label] is None for label in LABELS)]:
        listed_ids = f": {format_truncated_list(ids)}" if len(ids) < len(pairs) else ""
        yield f"{len(ids)} with no labels{listed_ids}"
    ids = [pair.id for pair in pairs if pair.split == "train" and pair.labels[SCENE_COLUMN] is None]
    if ids and any(pair.labels[SCENE_COLUMN] for pair in pairs):
        yield (
            f"{len(ids)} in train with no scene: {format_truncated_list(ids)}; scores have no rows for seen and "
            "unseen scenes until you apply the file that `udcsit scenes` writes"
        )
    ids = [pair.id for pair in pairs if not pair.origin.credits]
    if 0 < len(ids) < len(pairs):
        yield f"{len(ids)} with no owner or licence: {format_truncated_list(ids)}; --authors and --license give them"
    if ids := [pair.id for pair in pairs if any(map(is_unverified, pair.origin.credits))]:
        yield (
            f"{len(ids)} with no licence, since the saved dataset does not identify their owner: "
            f"{format_truncated_list(ids)}; "
            "load the original with `udcsit_datasets.load_dataset` and save it again, or give --authors and --license"
        )


def _has_inherited_labels(pair: PlannedPair) -> bool:
    """Return whether `pair` has a known label, and all the labels of the stored pair under its id."""
    if pair.previous is None:
        return False
    indices = [pair.labels[label] for label in LABELS]
    previous_indices = [pair.previous.labels[label] for label in LABELS]
    return indices == previous_indices and any(index is not None for index in indices)
