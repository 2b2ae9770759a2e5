"""The validate stage: rejecting a build that would lose data or produce an invalid dataset.

Each check runs as soon as its input exists, so that a build fails before it does expensive work.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.manifest import SPLITS, WORK_DIRECTORY_NAME
from udcsit_datasets.io.integrity import compute_pixel_hash
from udcsit_datasets.io.shards import map_shard

from ..sources.layouts import KNOWN_CREDITS
from ..sources.model import MAX_REPORTED_ERRORS
from ..storage.reader import read_row
from ..storage.repair import get_repair_advice
from .context import BuildContext
from .pair import PlannedPair
from .plan import Plan
from .reconcile import Reconciliation
from .request import BuildRequest
from .summary import Changes, compute_changes

logger = logging.getLogger("udcsit")

_MAX_ID_LENGTH = 200
_SWAPPED_QUANTILE = 0.2
_MAX_CONTRAST_RATIO = 1.05
"""A split counts as swapped if the `_SWAPPED_QUANTILE` of its `contrast` column exceeds this."""


def validate_output_dataset(context: BuildContext) -> None:
    """Raise UdcsitError if the ids of stored pairs are lost, unless the build may replace the dataset."""
    request = context.request
    unidentified_count = context.dataset.unidentified_pair_count if context.dataset else 0
    may_discard_pairs = not request.repair and (request.replace or request.dry_run)
    if unidentified_count and not may_discard_pairs:
        raise UdcsitError(
            f"{request.output}: cannot repair the dataset: no intact file has the ids of {unidentified_count:,} pairs. "
            "Build it again from its sources, with --replace and without --mend"
        )


def validate_reconciliation(reconciliation: Reconciliation, context: BuildContext) -> None:
    """Raise UdcsitError for the problems that are known before any frame header is read."""
    pairs = reconciliation.pairs
    _validate_losses(reconciliation, context.request)
    _validate_settings_apply(pairs, context.request.explicit_settings)
    _validate_frame_sources(pairs, context)
    _validate_names(pairs)
    _validate_gt_presence(pairs)


def validate_plan(plan: Plan, context: BuildContext) -> list[str]:
    """Raise UdcsitError if `plan` must not be executed, judging by the rows that exist. Return remarks."""
    request = context.request
    _validate_not_empty(plan)
    _validate_losses(plan, request)
    if request.repair and not request.replace:
        _verify_repaired_pairs(plan)
    # A repair changes no split, so a GT that two splits already share does not prevent it.
    remarks = _validate_split_leakage(plan, context.hasher.hashes, compare_gts=not request.is_repair_only)
    if request.dry_run and not request.replace and (losses := _describe_losses(compute_changes(plan))):
        remarks.append(f"needs --replace, since it would {losses}")
    logger.info("validate: %d pairs passed, with %d shards still to write", len(plan.pairs), len(plan.pending_tasks))
    return remarks


def validate_executed_plan(plan: Plan, context: BuildContext) -> list[str]:
    """Raise UdcsitError if `plan`, all of whose rows exist, must not be committed. Return remarks."""
    request = context.request
    remarks = validate_plan(plan, context)
    if request.check_roles and (request.replace or not request.repair):
        _validate_roles(plan)
    return remarks


# Data loss


def _validate_losses(reconciliation: Reconciliation, request: BuildRequest) -> None:
    """Raise UdcsitError if the build would remove pairs or discard irreproducible pixels without `--replace`."""
    if request.replace or request.dry_run:
        return
    changes = compute_changes(reconciliation)
    losses = _describe_losses(changes)
    if not losses:
        return
    causes = list(_explain_losses(reconciliation.pairs))
    lines = [
        f"{request.output}: this would {losses}. The dataset is as it was.",
        *causes,
        *_suggest_alternatives(request, changes, may_add_pairs=not causes),
        "To go ahead, add --replace.",
    ]
    raise UdcsitError("\n  ".join(lines))


def _describe_losses(changes: Changes) -> str:
    """Describe the changes that need `--replace`, or return "" if there are none."""
    descriptions = []
    for action, names in (("replace the pixels of", changes.replaced), ("remove", changes.removed)):
        if names:
            noun = "pair" if len(names) == 1 else "pairs"
            descriptions.append(f"{action} {len(names):,} {noun} ({format_truncated_list(names)})")
    return " and ".join(descriptions)


def _explain_losses(pairs: Sequence[PlannedPair]) -> Iterator[str]:
    """Yield a line for each cause of a loss other than missing files or other files under the same id."""
    failed_pairs = [pair for pair in pairs if pair.was_stored and pair.result.alignment_failure]
    if failures := [f"{pair.id}: {pair.result.alignment_failure}" for pair in failed_pairs]:
        yield f"Their frames no longer match. {format_truncated_list(failures, 3)}"
    affected_pairs = [pair for pair in pairs if pair.discards_pixels and not pair.change.is_replacement]
    if dropped := [pair.name for pair in affected_pairs if pair.is_dropped]:
        yield f"A source drops {format_truncated_list(dropped)}, and no source has the files."
    if copied := [pair.name for pair in affected_pairs if pair.row and not pair.is_dropped]:
        yield (
            f"A source has {format_truncated_list(copied)} with other settings or levels, "
            "and cannot restore the stored ones."
        )
    if rebuilt := [pair.name for pair in affected_pairs if not (pair.row or pair.is_dropped)]:
        yield (
            f"The sources do not give the stored pixels and levels of {format_truncated_list(rebuilt)}: "
            "a file has changed, "
            "or this version reads or aligns it differently."
        )


def _suggest_alternatives(request: BuildRequest, changes: Changes, may_add_pairs: bool) -> Iterator[str]:
    """Yield the commands that the user may have intended, and that lose nothing."""
    invocation = request.invocation
    output = request.output
    sources = request.sources
    if invocation.command == "build":
        is_output_a_source = any(source.resolve() == output for source in sources)
        if len(sources) == 1 and not is_output_a_source and (sources[0] / WORK_DIRECTORY_NAME).is_dir():
            yield f"To change {sources[0]} itself: {invocation.format_command(sources[0])}"
        other_source_count = len(sources) - 1 if is_output_a_source else len(sources)
        if may_add_pairs and other_source_count > 0 and not request.repair:
            command = (
                invocation.format_command(output) if is_output_a_source else invocation.format_command(output, output)
            )
            if changes.replaced:
                yield f"To keep both, give the new pairs other ids, and run: {command}"
            else:
                yield f"To add the pairs: {command}"
    if not request.repair:
        yield f"To build elsewhere: {invocation.format_command(_find_unused_sibling(output))}"


def _find_unused_sibling(path: Path) -> Path:
    """Return the first of `path`-2, `path`-3 and so on that does not exist."""
    siblings = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(sibling for sibling in siblings if not sibling.exists())


def _verify_repaired_pairs(plan: Plan) -> None:
    """Verify that each repaired pair has its previous pixels or, if its shift or settings changed, the same files."""
    changed_names = []
    unverifiable_names = []
    for pair, row in plan.get_existing_rows().items():
        previous = pair.previous
        if previous is None or row is previous.row:
            continue
        has_same_parameters = previous.origin.settings == pair.origin.settings and previous.shift == pair.shift
        if previous.result.content_hash and has_same_parameters:
            if row.content_hash != previous.result.content_hash:
                changed_names.append(pair.name)
        elif previous.source_hash:
            if pair.source_hash not in ("", previous.source_hash):
                changed_names.append(pair.name)
        elif not (previous.row or previous.is_excluded):
            unverifiable_names.append(pair.name)
    if changed_names:
        raise UdcsitError(
            f"{format_truncated_list(changed_names)}: the source now gives other pixels than the dataset had. "
            "Give the earlier files "
            "or a copy of the dataset as the source, or accept these with --replace"
        )
    if unverifiable_names:
        raise UdcsitError(
            f"cannot verify pairs {format_truncated_list(unverifiable_names)}: "
            "the manifest has no source hash for them. "
            "Pass --replace to skip the check"
        )


# Pairs


def _validate_settings_apply(pairs: Sequence[PlannedPair], explicit_settings: Mapping[str, Any]) -> None:
    """Raise UdcsitError if `explicit_settings` differ from the pairs' settings, and no pair has files."""
    if any(pair.source for pair in pairs):
        return
    for settings in {pair.origin.settings for pair in pairs if not pair.is_excluded}:
        if settings.apply_explicit_settings(explicit_settings) != settings:
            raise UdcsitError(
                "a built dataset's pixels are copied as they are. To align, crop or read them in another way, "
                "give the files that they were built from as a source too"
            )


def _validate_frame_sources(pairs: Sequence[PlannedPair], context: BuildContext) -> None:
    """Raise UdcsitError if a pair has to be built, and no source has the files for that."""
    included_pairs = [pair for pair in pairs if not pair.is_excluded]
    for pair in included_pairs:
        if pair.source:
            can_apply_shift = pair.shift is None or pair.source.gt is not None
        else:
            can_apply_shift = pair.shift == pair.result.shift
        if not can_apply_shift:
            raise UdcsitError(f"pair {pair.name}: a new shift needs its input and GT files; give their source too")
    frameless_pairs = [pair for pair in included_pairs if not (pair.row or pair.source)]
    if corrupt_names := [pair.name for pair in frameless_pairs if pair.was_stored]:
        advice = _get_repair_advice(context)
        raise UdcsitError(
            f"{format_truncated_list(corrupt_names)}: in a corrupt shard, and no source has them. {advice}"
        )
    if frameless_pairs:
        names = format_truncated_list(pair.name for pair in frameless_pairs)
        raise UdcsitError(f"{names}: dropped, so it needs its source files; give their source too")


def _get_repair_advice(context: BuildContext) -> str:
    if context.request.repair:  # the repair command that `verify` prints may be the one that is running
        return "Give their files or a copy of the dataset as a source too, or drop them with --annotations"
    dataset = context.dataset
    if dataset and dataset.corrupt_shards:
        return get_repair_advice(dataset.revision, dataset.corrupt_shards).message
    return ""


def _validate_names(pairs: Sequence[PlannedPair]) -> None:
    """Raise UdcsitError unless each id is valid, and unique in its split."""
    pairs_by_name: dict[tuple[str, str], PlannedPair] = {}
    for pair in pairs:
        is_valid_id = pair.id.isprintable() and pair.id.strip() and len(pair.id) <= _MAX_ID_LENGTH
        if pair.source and not is_valid_id:
            raise pair.source.lq.source_file.make_error(
                f"an id has 1 to {_MAX_ID_LENGTH} printable characters; rename the file"
            )
        first = pairs_by_name.setdefault((pair.split, normalize_filename(pair.id).strip()), pair)
        if first is not pair:
            raise UdcsitError(
                f"{pair.location}: {first.location} is also a pair {pair.id!r} in {pair.split}; rename one"
            )


def _validate_gt_presence(pairs: Sequence[PlannedPair]) -> None:
    """Raise UdcsitError if a pair has no GT, unless it is in the test split and no test pair has one."""
    included_pairs = [pair for pair in pairs if not pair.is_excluded]
    test_pairs_with_gt = [pair for pair in included_pairs if pair.split == "test" and _has_gt(pair)]
    locations = [
        pair.location for pair in included_pairs if not _has_gt(pair) and (pair.split != "test" or test_pairs_with_gt)
    ]
    if not locations:
        return
    if moved_ids := [pair.id for pair in test_pairs_with_gt if pair.previous and pair.previous.split != "test"]:
        raise UdcsitError(
            f"{format_truncated_list(moved_ids)}: the test split has no GT, so a pair that has one cannot move there"
        )
    max_listed_count = MAX_REPORTED_ERRORS if any(map(_has_gt, included_pairs)) else 3
    raise UdcsitError(
        f"{format_truncated_list(locations, max_listed_count)}: no GT of the same name. Add it or remove the input; "
        "only an entire test split may come without GT"
    )


def _has_gt(pair: PlannedPair) -> bool:
    if pair.row:
        return pair.row.shard.schema.has_gt
    return bool(pair.source and pair.source.gt)


def _validate_not_empty(plan: Plan) -> None:
    """Raise UdcsitError if the dataset would store no pair."""
    if not plan.pairs:
        raise UdcsitError("the sources have a table, but no pairs. If it lists their files, give it with --pairs")
    if plan.shards:
        return
    reasons = [f"{pair.id}: {pair.exclusion_reason}" for pair in plan.pairs]
    message = f"every pair was excluded: {format_truncated_list(reasons, 3)}"
    if any(pair.result.alignment_failure for pair in plan.pairs):
        message += ". Check that the names match, raise --max-shift, or keep the frames as they are with --align none"
    raise UdcsitError(message)


def _validate_roles(plan: Plan) -> None:
    """Raise UdcsitError if nearly all inputs of a split have more contrast than their GTs. A display reduces it."""
    rows = plan.get_existing_rows()
    contrasts = {pair: row.values["contrast"] for pair, row in rows.items() if pair.source and row.values["contrast"]}
    for split in SPLITS:
        pairs = [pair for pair in contrasts if pair.split == split]
        new_sources = [pair.source for pair in pairs if pair.source and not pair.row]
        if not new_sources:
            continue
        if np.quantile([contrasts[pair] for pair in pairs], _SWAPPED_QUANTILE) > _MAX_CONTRAST_RATIO:
            file_names = [file.source_file.name for file in new_sources[0].frame_readers]
            raise UdcsitError(
                f"{format_truncated_list(file_names, 2)} and the rest of {split}: "
                "the inputs are sharper than the GTs, so the two look swapped. "
                "Swap them back, or confirm them with --no-check-roles"
            )


# Leakage between splits


def _validate_split_leakage(plan: Plan, file_hashes: Mapping[str, str], compare_gts: bool) -> list[str]:
    """Reject duplicates across splits, as far as the existing rows and the file hashes show them.

    Args:
        plan: The plan, whose shards may or may not have been written.
        file_hashes: The hashes of the source files that have been read, by stat fingerprint.
        compare_gts: Whether to also reject pairs that share only their GT.

    Returns:
        Remarks on the duplicates within a known dataset, which are kept.

    Raises:
        UdcsitError: If two splits share any other pair or GT.
    """
    rows = plan.get_existing_rows()
    pairs = [pair for shard in plan.shards for pair in shard.pairs]
    remarks = []
    pair_groups = _group_across_splits(pairs, lambda pair: pair.source_hash)
    pair_groups += _group_across_splits(rows, lambda pair: rows[pair].values["pixel_hash"])
    kept_pairs = _validate_duplicates(pair_groups, "the same pixels are", "Remove one of each")
    if kept_pairs:
        names = format_truncated_list(kept_pairs, 20)
        remarks.append(f"the published dataset has the same pixels in two splits, and both are kept: {names}")
    if not compare_gts:
        return remarks
    gt_groups = _group_across_splits(pairs, lambda pair: _get_gt_file_key(pair, file_hashes))
    gt_groups += _group_by_stored_gt(plan)
    kept_gts = _validate_duplicates(gt_groups, "the same GT is", "Move each group to one split, remove one pair")
    if unreported := [description for description in kept_gts if description not in kept_pairs]:
        names = format_truncated_list(unreported, 20)
        remarks.append(f"the published dataset has the same GT in two splits, and both pairs are kept: {names}")
    return remarks


def _group_across_splits(
    pairs: Iterable[PlannedPair], get_key: Callable[[PlannedPair], Hashable]
) -> list[list[PlannedPair]]:
    """Group `pairs` by key, ignoring empty keys, and return the groups that span several splits."""
    groups = defaultdict(list)
    for pair in pairs:
        if key := get_key(pair):
            groups[key].append(pair)
    return [group for group in groups.values() if len({pair.split for pair in group}) > 1]


def _get_gt_file_key(pair: PlannedPair, file_hashes: Mapping[str, str]) -> Hashable:
    """Return a key of the GT's file, which is the same however the pairs that share it are cropped or warped."""
    if not (pair.source and pair.source.gt):
        return None
    file = pair.source.gt.source_file
    file_id = file.known_hash or file_hashes.get(file.stat_fingerprint, file.stat_fingerprint)
    return file_id, pair.source.index


def _group_by_stored_gt(plan: Plan) -> list[list[PlannedPair]]:
    """Return the groups whose stored GT is identical. Only the rows whose previews are identical are read."""
    if plan.pending_tasks:  # a source's shards may not have been downloaded yet
        return []
    rows = plan.get_existing_rows()
    map_shard_cached = cache(map_shard)

    def get_gt_preview(pair: PlannedPair) -> bytes | None:
        row = rows[pair]
        return row.shard.metadata_table["gt"][row.index].as_py()

    def hash_gt(pair: PlannedPair) -> str:
        row = rows[pair]
        directory = row.shard.directory
        shard = row.shard.shard
        values, _ = read_row(map_shard_cached(directory, shard, False), row.index, directory / shard.path)
        return compute_pixel_hash({"gt": values["gt"]})

    candidate_groups = _group_across_splits(rows, get_gt_preview)
    return [group for candidates in candidate_groups for group in _group_across_splits(candidates, hash_gt)]


def _validate_duplicates(groups: Iterable[list[PlannedPair]], subject: str, fix: str) -> list[str]:
    """Raise UdcsitError unless each group lies within one known dataset. Return two pair names for each group."""
    allowed = []
    leaks = []
    for group in groups:
        other = next(pair for pair in group if pair.split != group[0].split)
        description = f"{group[0].name} and {other.name}"
        if set(KNOWN_CREDITS).intersection(*(pair.origin.credits for pair in group)):
            allowed.append(description)
        else:
            leaks.append(description)
    if leaks:
        names = format_truncated_list(dict.fromkeys(leaks))
        raise UdcsitError(f"{subject} in two splits: {names}. {fix}, or drop it with --annotations")
    return list(dict.fromkeys(allowed))
