"""The reconcile stage: determining the dataset's pairs, their annotations, and the source of their pixels.

It merges the sources into the output dataset, applies the annotation records, and selects the requested subset. In a
repair (`--mend`), the sources supply only frames. No function in this module reads a file.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from udcsit_datasets.errors import format_truncated_list
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.manifest import Subset
from udcsit_datasets.io.markup import escape_spreadsheet_text
from udcsit_datasets.labels import ANNOTATION_COLUMNS, LABELS

from ..sources.names import is_role_or_split_name, split_path
from ..sources.tables.annotations import AnnotationRecord
from ..sources.tables.reader import normalize_id
from .matching import merge_datasets, merge_source_pairs
from .origins import apply_credit, describe_replaced_credits
from .pair import ROW_ALGORITHM_VERSION, DatasetState, PairAnnotations, PlannedPair, StoredPair, find_duplicates
from .request import BuildRequest
from .scan import ScanResult
from .subsets import SubsetSelection, describe_subsets

logger = logging.getLogger("udcsit")


@dataclass(frozen=True)
class Reconciliation:
    """What the dataset is to record after the build."""

    pairs: Sequence[PlannedPair]
    """The pairs to store, and the excluded ones."""
    removed_pairs: Sequence[StoredPair]
    """The stored pairs that have no successor in `pairs`."""
    pending_annotations: Sequence[AnnotationRecord]
    subsets: Sequence[Subset]
    remarks: Sequence[str]
    """Lines for the summary."""


def reconcile_pairs(scan: ScanResult, request: BuildRequest) -> Reconciliation:
    """Combine the output dataset, the sources and the overrides into the pairs that the dataset is to record."""
    reconciliation = (
        _reconcile_repair(scan, request.explicit_settings) if request.repair else _reconcile_build(scan, request)
    )
    logger.info(
        "reconcile: %d pairs (%d new, %d excluded), %d removed, %d pending annotations",
        len(reconciliation.pairs),
        sum(pair.previous is None for pair in reconciliation.pairs),
        sum(pair.is_excluded for pair in reconciliation.pairs),
        len(reconciliation.removed_pairs),
        len(reconciliation.pending_annotations),
    )
    return reconciliation


def _reconcile_build(scan: ScanResult, request: BuildRequest) -> Reconciliation:
    """Reconcile a build whose sources are everything that the dataset is to hold."""
    state = merge_datasets(scan.output_state, scan.source_states, scan.is_output_a_source)
    merged_pairs = merge_source_pairs(state.pairs, scan.source_pairs, scan.fingerprints, scan.origin_rules)
    credited_pairs = apply_credit(merged_pairs, request.credit) if request.credit else merged_pairs
    if _is_unrelated_dataset(scan, credited_pairs):
        return _reconcile_unrelated_dataset(scan, request)
    state, remarks = _apply_annotations(replace(state, pairs=credited_pairs), scan.source_annotations, scan.overrides)
    remarks += describe_replaced_credits(merged_pairs, credited_pairs)

    available = [pair for pair in state.pairs if pair.change.is_in_sources or pair.is_dropped]
    selected = _select_subset(scan, request.selection, available)
    subsets = describe_subsets(request.selection, available, selected, scan.source_manifests, scan.parent_revision_ids)
    remarks += map(str, subsets)

    omitted = [pair for pair in state.pairs if pair.previous and pair not in selected]
    # The annotations of a removed pair become pending, and apply again if it is added later.
    pending_annotations = list(state.pending_annotations)
    for pair in omitted:
        if pair.annotations != PairAnnotations():
            pending_annotations.append(_create_pending_record(pair, state.multi_split_keys))
    return Reconciliation(
        pairs=[_clear_stale_result(pair) for pair in available if pair in selected],
        removed_pairs=[pair.previous for pair in omitted if pair.previous and pair.was_stored],
        pending_annotations=pending_annotations,
        subsets=subsets,
        remarks=remarks,
    )


def _is_unrelated_dataset(scan: ScanResult, pairs: Sequence[PlannedPair]) -> bool:
    """Return whether the sources are a different dataset, which inherits nothing from the output."""
    output_state = scan.output_state
    if not output_state.pairs:
        return False
    dropped_keys = {record.key for record in scan.overrides if record.values.get("drop")}
    for pair in pairs:
        is_retained = pair.change.is_in_sources or pair.key in dropped_keys
        if is_retained and pair.was_stored and not pair.change.is_replacement:
            return False
    added_keys = {pair.key for pair in pairs if pair.change.is_in_sources and not pair.was_stored}
    expected_keys = {record.key for record in output_state.pending_annotations}
    expected_keys |= {pair.key for pair in output_state.pairs if pair.is_excluded}
    return any(pair.change.is_replacement for pair in pairs) or not added_keys <= expected_keys


def _reconcile_unrelated_dataset(scan: ScanResult, request: BuildRequest) -> Reconciliation:
    """Reconcile as if the output were empty, and then mark each of its stored pairs as replaced or removed."""
    reconciliation = _reconcile_build(replace(scan, output_state=DatasetState()), request)
    unmatched = {
        (pair.split, normalize_filename(pair.id)): pair for pair in scan.output_state.pairs if not pair.is_excluded
    }
    pairs = []
    for pair in reconciliation.pairs:
        previous = None if pair.is_excluded else unmatched.pop((pair.split, normalize_filename(pair.id)), None)
        change = replace(pair.change, is_replacement=previous is not None)
        pairs.append(replace(pair, previous=previous, change=change))
    return replace(reconciliation, pairs=pairs, removed_pairs=list(unmatched.values()))


def _select_subset(scan: ScanResult, selection: SubsetSelection, pairs: Sequence[PlannedPair]) -> set[PlannedPair]:
    """Apply `selection` to the pairs that are added to the dataset or, if there are none, to all.

    The dataset's dropped pairs stay recorded in either case.
    """
    is_adding_pairs = scan.is_output_a_source and (scan.source_states or scan.source_pairs)
    if not is_adding_pairs:
        return selection.select_pairs(pairs) | {pair for pair in pairs if pair.is_dropped and pair.previous}
    source_dataset_keys = {pair.key for state in scan.source_states for pair in state.pairs}
    incoming_pairs = [pair for pair in pairs if pair.source or pair.key in source_dataset_keys]
    return selection.select_pairs(incoming_pairs) | {pair for pair in pairs if pair.previous}


def _clear_stale_result(pair: PlannedPair) -> PlannedPair:
    """Clear the result of `pair` if its shift has changed or its shard is corrupt."""
    is_corrupt = pair.row is not None and not pair.row.shard.is_intact
    if is_corrupt or pair.shift != pair.result.shift:
        return pair.clear_result()
    return pair


def _create_pending_record(pair: PlannedPair, multi_split_keys: frozenset[str]) -> AnnotationRecord:
    """Return the annotations of `pair` as a pending record, which names the split if the id alone is ambiguous."""
    values = dict(pair.annotations.values)
    if pair.key in multi_split_keys:
        values["split"] = pair.split
    return PairAnnotations.from_values(values, pair.annotations.overruled).to_pending_record(pair.key)


# Repair


def _reconcile_repair(scan: ScanResult, explicit_settings: Mapping[str, Any]) -> Reconciliation:
    """Reconcile a repair, in which the sources supply frames for the dataset's pairs and nothing else."""
    output_state = scan.output_state
    output_pairs = merge_datasets(output_state, [], is_output_a_source=True).pairs
    # Each source is merged separately, so that different pixels in one cannot hide the correct pixels in another.
    dataset_candidates: list[PlannedPair] = []
    for source_state in scan.source_states:
        dataset_candidates += merge_datasets(output_state, [source_state], is_output_a_source=True).pairs
    file_candidates = merge_source_pairs(output_pairs, scan.source_pairs, scan.fingerprints, scan.origin_rules)
    repaired = {pair.previous: pair for pair in output_pairs}
    for candidate in (*dataset_candidates, *file_candidates):
        stored_pair = candidate.previous
        if stored_pair and _may_have_frames(candidate, stored_pair):
            repaired[stored_pair] = _supply_frames(repaired[stored_pair], candidate, explicit_settings)

    state = DatasetState(list(repaired.values()), output_state.pending_annotations, output_state.multi_split_keys)
    state, remarks = _apply_annotations(state, (), scan.overrides)
    fallbacks = {pair.previous: pair for pair in file_candidates if pair.source}
    pairs = []
    for pair in state.pairs:
        pair = _clear_stale_result(pair)
        pair = _apply_fallback(pair, fallbacks.get(pair.previous), explicit_settings)
        pairs.append(_update_provenance(pair))
    return Reconciliation(pairs, [], state.pending_annotations, output_state.subsets, remarks)


def _may_have_frames(candidate: PlannedPair, stored_pair: StoredPair) -> bool:
    """Return False if `candidate` is known to have other pixels or levels than `stored_pair`."""
    # With neither a row nor a source hash, the candidate can be verified only after its row is built.
    if not (stored_pair.row or stored_pair.source_hash):
        return True
    if candidate.source:
        return candidate.change.is_reproducible
    stored_hash = stored_pair.result.content_hash
    return candidate.result.content_hash == stored_hash or not (stored_hash or candidate.change.is_replacement)


def _supply_frames(pair: PlannedPair, candidate: PlannedPair, explicit_settings: Mapping[str, Any]) -> PlannedPair:
    """Return the dataset's `pair` with the files or the row of `candidate`."""
    # The validate stage verifies a pair that has no intact row, after its row is built.
    had_intact_row = bool(pair.previous and pair.previous.result.intact_row)
    is_reproducible = candidate.change.is_reproducible or not had_intact_row
    pair = replace(pair, change=replace(pair.change, is_reproducible=is_reproducible))
    if not candidate.source:
        if pair.result.intact_row or not candidate.row or candidate.result.shift != pair.result.shift:
            return pair
        result = replace(pair.result, row=candidate.row)
        return replace(pair, result=result, source_hash=candidate.source_hash or pair.source_hash)
    is_input_only = pair.row is not None and not pair.row.shard.schema.has_gt
    gt = None if is_input_only else candidate.source.gt
    pair = replace(pair, source=replace(candidate.source, gt=gt, annotation=None))
    settings = pair.origin.settings.apply_explicit_settings(explicit_settings)
    if settings == pair.origin.settings:
        return pair
    origin = replace(pair.origin, settings=settings, algorithm_version=ROW_ALGORITHM_VERSION)
    return replace(pair, origin=origin).clear_result()


def _apply_fallback(
    pair: PlannedPair, fallback: PlannedPair | None, explicit_settings: Mapping[str, Any]
) -> PlannedPair:
    """Give `pair` the files of `fallback` if it has to be built and no source has its own. That needs --replace."""
    if fallback is None or pair.source or pair.is_dropped:
        return pair
    updated = _supply_frames(pair, fallback, explicit_settings)
    return pair if updated.row or updated.result.alignment_failure else updated


def _update_provenance(pair: PlannedPair) -> PlannedPair:
    """Reset the source hash and the simulation options of a pair that is rebuilt, to record those of its new files."""
    if pair.row or pair.is_excluded or not pair.source:
        return pair
    origin = replace(pair.origin, simulation=tuple(pair.source.simulation.items()))
    return replace(pair, source_hash="", origin=origin)


# Annotation records


class _RecordType(Enum):
    """Where an annotation record comes from: a manifest, a source's annotation file, or an override file."""

    PENDING = auto()
    SOURCE = auto()
    OVERRIDE = auto()


@dataclass
class _PairRecords:
    """The annotation records that refer to one pair."""

    pending: list[AnnotationRecord] = field(default_factory=list)
    source: list[AnnotationRecord] = field(default_factory=list)
    overrides: list[AnnotationRecord] = field(default_factory=list)

    @property
    def has_only_overrides(self) -> bool:
        return not (self.pending or self.source)

    def add_record(self, record: AnnotationRecord, record_type: _RecordType) -> None:
        match record_type:
            case _RecordType.PENDING:
                self.pending.append(record)
            case _RecordType.SOURCE:
                self.source.append(record)
            case _RecordType.OVERRIDE:
                self.overrides.append(record)

    def update_annotations(
        self,
        annotations: PairAnnotations,
        pair_list_record: AnnotationRecord | None = None,
        default_split: str | None = None,
    ) -> PairAnnotations:
        """Apply the pending records, `pair_list_record`, the source records and the overrides, in that order."""
        for record in self.pending:
            annotations = annotations.merge_with(PairAnnotations(record.values, record.overruled))
        pair_list_records = [pair_list_record] if pair_list_record else []
        return annotations.apply_records([pair_list_records, self.source], self.overrides, default_split)


def _apply_annotations(
    state: DatasetState[PlannedPair], source_records: Sequence[AnnotationRecord], overrides: Sequence[AnnotationRecord]
) -> tuple[DatasetState[PlannedPair], list[str]]:
    """Apply each annotation record to its pair, or keep it as pending. Return the new state, and remarks."""
    pairs_by_key = defaultdict(list)
    for pair in state.pairs:
        pairs_by_key[pair.key].append(pair)
    multi_split_keys = _collect_multi_split_keys(state, source_records, overrides)
    records_by_pair: dict[PlannedPair, _PairRecords] = defaultdict(_PairRecords)
    unmatched: dict[tuple[str, str | None], _PairRecords] = defaultdict(_PairRecords)
    for record_type, records in (
        (_RecordType.PENDING, state.pending_annotations),
        (_RecordType.SOURCE, source_records),
        (_RecordType.OVERRIDE, overrides),
    ):
        for record in records:
            candidates = pairs_by_key.get(_get_path_key(record.id)) or pairs_by_key.get(record.key, [])
            if target := _find_target_pair(record, record_type, candidates, multi_split_keys):
                records_by_pair[target].add_record(record, record_type)
                continue
            if record.row:
                record.validate_id_format()
            split = record.split if record.key in multi_split_keys else None
            unmatched[record.key, split].add_record(record, record_type)

    pairs = []
    overridden_ids = []
    for pair in state.pairs:
        pair_records = records_by_pair[pair]
        pair_list_record = pair.source.annotation if pair.source else None
        annotations = pair_records.update_annotations(pair.annotations, pair_list_record, pair.default_split)
        change = pair.change
        if any(record.values.get("drop") for record in pair_records.overrides):
            change = replace(change, is_drop_requested=True)
        pairs.append(replace(pair, annotations=annotations, change=change))
        if not pair_records.overrides and _is_contradicted(annotations, pair_records.source):
            overridden_ids.append(pair.id)

    pending_annotations = []
    for (key, _), pair_records in unmatched.items():
        annotations = pair_records.update_annotations(PairAnnotations())
        if annotations.values or annotations.overruled:
            pending_annotations.append(annotations.to_pending_record(key))

    unmatched_records = list(unmatched.values())
    splits = {pair.split for pair in pairs}
    _validate_unmatched_overrides(unmatched_records, splits)
    remarks = list(_describe_unmatched_records(unmatched_records, splits))
    if overridden_ids:
        remarks.append(
            f"{len(overridden_ids)} keep an override that the source's annotation file lacks: "
            f"{format_truncated_list(overridden_ids)}; "
            "--annotations changes them"
        )
    remarks += _describe_ignored_columns([*source_records, *overrides])
    remarks += _describe_discovered_files(source_records)
    return DatasetState(pairs, pending_annotations, multi_split_keys), remarks


def _collect_multi_split_keys(state: DatasetState[PlannedPair], *tables: Sequence[AnnotationRecord]) -> frozenset[str]:
    """Return the keys that identify a pair only together with a split, as in datasets that number each split from 1."""
    pair_names = {(pair.key, pair.explicit_split) for pair in state.pairs}
    keys = state.multi_split_keys | find_duplicates(key for key, _ in pair_names)
    for table in tables:
        record_names = {(record.key, record.split) for record in table if record.split}
        table_keys = find_duplicates(key for key, _ in record_names)
        if keys or len(table_keys) > 1:  # a single id in two splits is more likely an error in the table
            keys |= table_keys
    return keys


def _get_path_key(record_id: str) -> str:
    """Return the key of the pair that `record_id` names by a path such as hall/GT/0001.png, or "" if it is no path."""
    parts = split_path(record_id)
    if len(parts) < 2:
        return ""
    return normalize_id("_".join(part for part in parts if not is_role_or_split_name(part)))


def _find_target_pair(
    record: AnnotationRecord, record_type: _RecordType, candidates: list[PlannedPair], multi_split_keys: frozenset[str]
) -> PlannedPair | None:
    """Return the candidate that `record` refers to. Raise UdcsitError if it is ambiguous, unless it is pending."""
    # Ids such as 1 and 01 have the same key, but a record may still spell one of them exactly.
    if exact_matches := [pair for pair in candidates if record.id == escape_spreadsheet_text(pair.id).strip()]:
        candidates = exact_matches
    if record.split and multi_split_keys:
        candidates = _filter_by_split(record, record_type, candidates, multi_split_keys)
    elif record_type is _RecordType.SOURCE and any(pair.source for pair in candidates):
        candidates = [pair for pair in candidates if pair.source]
    if len(candidates) > 1:
        if record_type is _RecordType.PENDING:
            return None
        if len({pair.split for pair in candidates}) > 1:
            raise record.make_error(f"{record.id} is in several splits, so the row needs a Dataset column")
        pair_ids = sorted({pair.id for pair in candidates})
        if len(pair_ids) > 1:
            raise record.make_error(f"it could mean any of {format_truncated_list(pair_ids)}; rename one")
    return candidates[0] if candidates else None


def _filter_by_split(
    record: AnnotationRecord, record_type: _RecordType, candidates: list[PlannedPair], multi_split_keys: frozenset[str]
) -> list[PlannedPair]:
    """Return the candidates that are or were in the split of `record`, or else those that it may move there."""
    if current_members := [pair for pair in candidates if pair.split == record.split]:
        return current_members
    if former_members := [pair for pair in candidates if record.split in pair.known_splits]:
        return former_members
    # A record moves a pair only if it cannot refer to a pair with the same id in another split.
    if record.key in multi_split_keys:
        return []
    if record_type is _RecordType.OVERRIDE:
        return candidates
    is_source_record = record_type is _RecordType.SOURCE
    return [pair for pair in candidates if (is_source_record and pair.source) or not pair.explicit_split]


def _is_contradicted(annotations: PairAnnotations, records: Sequence[AnnotationRecord]) -> bool:
    """Return whether one of `records` has a value that differs from that in `annotations`."""
    return any(annotations.values.get(name) != value for record in records for name, value in record.values.items())


def _validate_unmatched_overrides(unmatched: Sequence[_PairRecords], splits: set[str]) -> None:
    """Raise UdcsitError for an override that only drops or shifts an unknown id, unless its split has no pairs yet."""
    overrides = [record for records in unmatched if records.has_only_overrides for record in records.overrides]
    for record in overrides:
        has_action = record.values.get("drop") or record.values.get("shift")
        has_labels = not record.values.keys().isdisjoint(ANNOTATION_COLUMNS)
        if has_action and not has_labels and record.split in (None, *splits):
            raise record.make_error(f"{record.id!r} is not among the pairs")


def _describe_unmatched_records(unmatched: Sequence[_PairRecords], splits: set[str]) -> Iterator[str]:
    """Yield a remark on the new records that match no pair, with the ids that are most likely mistyped first."""
    new_records = []
    override_only_ids = set()
    for records in unmatched:
        if records.overrides:
            new_records.append(records.overrides[0])
            if records.has_only_overrides:
                override_only_ids.add(records.overrides[0].id)
        elif records.source:
            new_records.append(records.source[0])
    # A record for a split that has no pairs yet is expected, so it is listed last.
    new_records.sort(key=lambda record: (record.id not in override_only_ids, record.split not in (None, *splits)))
    if new_records:
        listed_ids = format_truncated_list((record.id for record in new_records), 10)
        yield f"{len(new_records)} of the annotation records have no files yet, and are kept: {listed_ids}"


def _describe_ignored_columns(records: Sequence[AnnotationRecord]) -> Iterator[str]:
    """Yield a remark for each file that lacks a label and has unknown columns, which may be misspelled headers."""
    rows_by_file = {record.row.table_name: record.row for record in records if record.row}
    for file_name, row in rows_by_file.items():
        if row.ignored_columns and not LABELS.keys() <= row.fields.keys():
            yield f"{file_name}: ignored the columns {format_truncated_list(row.ignored_columns)}"


def _describe_discovered_files(source_records: Sequence[AnnotationRecord]) -> Iterator[str]:
    """Yield a remark that names the annotation files found in the sources, since the user did not give them."""
    file_names = dict.fromkeys(record.row.table_name for record in source_records if record.row)
    if file_names:
        noun = "file" if len(file_names) == 1 else "files"
        yield f"read the annotation {noun} {format_truncated_list(file_names)}"
