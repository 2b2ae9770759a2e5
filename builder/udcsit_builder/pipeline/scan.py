"""The scan stage: reading the sources and the annotation files, so that the reconcile stage needs no file access."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.image.filters import disable_opencv_threading
from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.revisions import Revision, is_dataset, locate_revision

from ..concurrency import map_on_threads
from ..sources.discovery import DiscoveryResult, discover_pairs, find_copy_candidates, list_sources
from ..sources.model import SourcePair
from ..sources.official import has_official_shape_and_id, is_official_annotation_file
from ..sources.saved_dataset import is_saved_dataset, read_saved_dataset
from ..sources.tables.annotations import AnnotationRecord, read_annotations
from ..sources.tables.reader import TABLE_SUFFIXES, normalize_id
from ..storage.reader import open_source_dataset
from .context import BuildContext, is_output_compact
from .jobs import BuildRowJob, create_build_job
from .matching import SourceFingerprint, find_possible_matches, merge_datasets
from .origins import OriginRules, get_most_common_settings, has_official_pairs
from .pair import ROW_ALGORITHM_VERSION, DatasetState, Pair, PlannedPair, StoredPair, read_dataset_state
from .rows import compute_row_content_hash
from .settings import Settings

logger = logging.getLogger("udcsit")

type _Comparison = tuple[int, Pair]
"""The index of a source pair, and a pair whose row its files may reproduce."""


@dataclass(frozen=True)
class ScanResult:
    """The contents of the output dataset, the sources and the override files."""

    output_state: DatasetState[StoredPair]
    is_output_a_source: bool
    source_revisions: Sequence[Revision]
    """The built datasets among the sources, other than the output."""
    source_states: Sequence[DatasetState[StoredPair]]
    """The state of each of `source_revisions`."""
    source_pairs: Sequence[SourcePair]
    """The pairs that the sources have as files."""
    fingerprints: Sequence[SourceFingerprint]
    """The fingerprint of each of `source_pairs`."""
    source_annotations: Sequence[AnnotationRecord]
    """The records of the annotation files that were found in the sources."""
    overrides: Sequence[AnnotationRecord]
    origin_rules: OriginRules
    source_manifests: Sequence[Manifest]
    """The manifests of all built datasets that supply pairs, including the output if it is a source."""
    parent_revision_ids: Sequence[str]
    """The revisions that a subset would be taken from."""
    compact: bool
    """Whether the output is to have compact frames."""


def scan_sources(context: BuildContext) -> ScanResult:
    """Find the pairs and the annotation records of the sources, and compute a fingerprint for each source pair."""
    request = context.request
    # These are read first, so that an error in one is reported before an archive is read.
    override_files = {path: read_annotations(path, str(path)) for path in request.annotation_files}
    revisions = {path: locate_revision(path) for path in request.sources if is_dataset(path)}
    revisions_by_directory = {revision.directory: revision for revision in revisions.values()}
    source_revisions = [
        revision for revision in revisions_by_directory.values() if revision.directory != request.output
    ]
    if request.repair and not context.dataset:
        raise UdcsitError(f"{request.output}: no dataset for --mend to repair; name it with -o")
    output_state = read_dataset_state(context.dataset) if context.dataset else DatasetState[StoredPair]()
    is_output_a_source = request.repair or request.output in revisions_by_directory
    source_states = [read_dataset_state(open_source_dataset(revision)) for revision in source_revisions]
    known_pairs = merge_datasets(output_state, [] if request.repair else source_states, is_output_a_source).pairs

    dataset_settings = get_most_common_settings((pair.origin for pair in known_pairs), Settings())
    settings = dataset_settings.apply_explicit_settings(request.explicit_settings)
    other_sources = [path for path in request.sources if path not in revisions]
    discovered, variants = _discover_pairs(other_sources, settings, known_pairs, context)
    source_pairs = discovered.pairs

    has_official_overrides = any(
        is_official_annotation_file(path.name, records) for path, records in override_files.items()
    )
    has_official_files = discovered.is_official or has_official_overrides
    may_be_official = has_official_files or has_official_pairs(known_pairs)
    resembles_official = [may_be_official and has_official_shape_and_id(pair) for pair in source_pairs]
    fingerprints = _compute_fingerprints(discovered, variants, known_pairs, context)
    fingerprints = _compare_contents(source_pairs, fingerprints, known_pairs, context)

    source_manifests = [*request.source_manifests, *(revision.manifest for revision in revisions.values())]
    parent_manifests = source_manifests
    if len(request.sources) > 1:
        parent_manifests = [revision.manifest for revision in source_revisions]
    overrides = [record for records in override_files.values() for record in records]
    logger.info(
        "scan: %d source pairs, %d source datasets, %d annotation records, %d overrides; the output has %d pairs",
        len(source_pairs),
        len(source_states),
        len(discovered.annotations),
        len(overrides),
        len(output_state.pairs),
    )
    return ScanResult(
        output_state=output_state,
        is_output_a_source=is_output_a_source,
        source_revisions=source_revisions,
        source_states=source_states,
        source_pairs=source_pairs,
        fingerprints=fingerprints,
        source_annotations=discovered.annotations,
        overrides=overrides,
        origin_rules=OriginRules(
            request.explicit_settings, Settings(psf=settings.psf), has_official_files, resembles_official
        ),
        source_manifests=source_manifests,
        parent_revision_ids=[manifest.revision for manifest in parent_manifests],
        compact=is_output_compact(request, context.dataset, source_revisions),
    )


def _discover_pairs(
    paths: Sequence[Path], settings: Settings, known_pairs: Sequence[PlannedPair], context: BuildContext
) -> tuple[DiscoveryResult, list[SourcePair]]:
    """Return the contents of `paths`, and their pairs under each other `psf` that one of `known_pairs` records."""
    saved_datasets = {path: read_saved_dataset(path) for path in paths if is_saved_dataset(path)}
    discovered = context.request.generated_pairs
    variants: list[SourcePair] = []
    if not discovered:
        file_paths = [path for path in paths if path not in saved_datasets]
        discovered, variants = _discover_files(file_paths, settings, known_pairs, context)
    saved_pairs = [pair for pairs in saved_datasets.values() for pair in pairs]
    return replace(discovered, pairs=[*discovered.pairs, *saved_pairs]), variants


def _discover_files(
    paths: Sequence[Path], settings: Settings, known_pairs: Sequence[PlannedPair], context: BuildContext
) -> tuple[DiscoveryResult, list[SourcePair]]:
    """Return the contents and the PSF variants of the directories, archives and pair lists in `paths`."""
    request = context.request
    known_ids = {normalize_filename(pair.id) for pair in known_pairs}
    # A pair that the dataset has is probably kept, so its frames are not spooled. Nor are those of a subset's
    # sources, until the labels at the end of the archive have determined which pairs are selected.
    defer_all_files = request.dry_run or request.repair or bool(request.selection.cli_arguments)
    listings = list_sources(
        paths, context.spools, lambda file: defer_all_files or normalize_filename(file.stem) in known_ids
    )
    possible_copies = find_copy_candidates(listings)
    context.hasher.hash_files(unpacked for _, unpacked in possible_copies)
    copies = {
        packed.stat_fingerprint: unpacked.stat_fingerprint
        for packed, unpacked in possible_copies
        if packed.known_hash == context.hasher.hashes[unpacked.stat_fingerprint]
    }
    table_paths = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]
    pair_lists = [*request.pair_lists, *table_paths]
    discovered = discover_pairs(listings, settings, pair_lists, request.annotation_files, copies)
    variants: list[SourcePair] = []
    for psf in {pair.origin.settings.psf for pair in known_pairs} - {settings.psf}:
        variant_settings = replace(settings, psf=psf)
        with suppress(UdcsitError):  # the sources no longer have that PSF
            variants += discover_pairs(listings, variant_settings, pair_lists, request.annotation_files, copies).pairs
    return discovered, variants


def _compute_fingerprints(
    discovered: DiscoveryResult,
    variants: Sequence[SourcePair],
    known_pairs: Sequence[PlannedPair],
    context: BuildContext,
) -> list[SourceFingerprint]:
    """Return each source pair's fingerprint. Except in a dry run, new pairs are hashed later, as they are built."""
    pairs_to_hash = [*discovered.pairs, *variants]
    if not context.request.dry_run:
        known_ids = {normalize_filename(pair.id) for pair in known_pairs}
        pairs_to_hash = [pair for pair in pairs_to_hash if normalize_filename(pair.id) in known_ids]
    context.hasher.hash_files(file for pair in pairs_to_hash for file in pair.source_files)
    file_hashes = context.hasher.hashes
    psf_variant_hashes = defaultdict(list)
    for variant in variants:
        psf_variant_hashes[variant.id, variant.split].append(variant.compute_source_hash(file_hashes))
    fingerprints = []
    for pair, splits in zip(discovered.pairs, _list_named_splits(discovered), strict=True):
        source_hash = pair.compute_source_hash(file_hashes)
        input_only_hash = replace(pair, gt=None).compute_source_hash(file_hashes)
        variant_hashes = [input_only_hash, *psf_variant_hashes[pair.id, pair.split]]
        fingerprints.append(SourceFingerprint(pair.id, splits, source_hash, variant_hashes=variant_hashes))
    return fingerprints


def _list_named_splits(discovered: DiscoveryResult) -> list[set[str | None]]:
    """Return, for each source pair, the splits that its directory and its annotation records name."""
    annotated_splits = defaultdict(set)
    for record in discovered.annotations:
        annotated_splits[record.key].add(record.split)
    keys = [normalize_id(pair.id) for pair in discovered.pairs]
    key_counts = Counter(keys)
    named_splits = []
    for pair, key in zip(discovered.pairs, keys, strict=True):
        splits = {pair.split}
        if pair.annotation:
            splits.add(pair.annotation.split)
        if key_counts[key] == 1 and len(annotated_splits[key]) == 1:
            splits |= annotated_splits[key]
        named_splits.append(splits - {None})
    return named_splits


def _compare_contents(
    source_pairs: Sequence[SourcePair],
    fingerprints: Sequence[SourceFingerprint],
    known_pairs: Sequence[PlannedPair],
    context: BuildContext,
) -> list[SourceFingerprint]:
    """Return `fingerprints` with `content_hash` and `stale_content_hashes` set.

    This builds the frames of the pairs for which the file hashes cannot show whether they produce the stored pixels.
    """
    outdated = list(_find_outdated_pairs(fingerprints, known_pairs))
    possible_matches = [
        (index, pair)
        for index, pair in find_possible_matches(known_pairs, fingerprints)
        if _has_same_simulation(source_pairs[index], pair)
    ]
    # An excluded pair has no content to compare, so it counts as stale and the build tries it again.
    comparable = [(index, pair) for index, pair in outdated if pair.result.content_hash]
    reproduced = _run_comparisons(source_pairs, comparable, context, ignore_added_gt=True)
    reproduced |= _run_comparisons(source_pairs, possible_matches, context, ignore_added_gt=False)
    updated = list(fingerprints)
    for index, pair in outdated:
        if (index, pair) not in reproduced:
            stale_hashes = [*updated[index].stale_content_hashes, pair.result.content_hash]
            updated[index] = replace(updated[index], stale_content_hashes=stale_hashes)
    for index, pair in possible_matches:
        if (index, pair) in reproduced:
            updated[index] = replace(updated[index], content_hash=pair.result.content_hash)
    return updated


def _find_outdated_pairs(
    fingerprints: Sequence[SourceFingerprint], known_pairs: Sequence[PlannedPair]
) -> Iterator[_Comparison]:
    """Yield the pairs whose files are unchanged, but which another `ROW_ALGORITHM_VERSION` built."""
    pairs_by_id: dict[str, dict[tuple[str, str], Pair]] = defaultdict(dict)
    for known_pair in known_pairs:
        # The two differ if a source dataset has another row for a stored pair.
        versions: list[Pair] = [known_pair.previous, known_pair] if known_pair.previous else [known_pair]
        for pair in versions:
            pairs_by_id[normalize_filename(pair.id)][pair.source_hash, pair.result.content_hash] = pair
    for index, fingerprint in enumerate(fingerprints):
        for pair in pairs_by_id[normalize_filename(fingerprint.id)].values():
            if fingerprint.has_source_files(pair) and pair.origin.algorithm_version != ROW_ALGORITHM_VERSION:
                yield index, pair


def _has_same_simulation(source_pair: SourcePair, pair: Pair) -> bool:
    """Compare the simulation options that are not None, since an earlier version may lack the others."""
    requested = {name: value for name, value in source_pair.simulation.items() if value is not None}
    recorded = {name: value for name, value in pair.origin.simulation if value is not None}
    return requested == recorded


def _run_comparisons(
    source_pairs: Sequence[SourcePair], comparisons: Sequence[_Comparison], context: BuildContext, ignore_added_gt: bool
) -> set[_Comparison]:
    """Return the comparisons whose files reproduce the pair. `ignore_added_gt` omits a GT that the row lacks."""

    def is_reproduced(comparison: _Comparison) -> bool:
        index, pair = comparison
        source_pair = source_pairs[index]
        if ignore_added_gt and pair.row and not pair.row.shard.schema.has_gt:
            source_pair = replace(source_pair, gt=None)
        try:
            jobs = _list_reproduction_jobs(pair, source_pair)
            return any(compute_row_content_hash(job) == pair.result.content_hash for job in jobs)
        except UdcsitError:
            return False
        finally:
            advance(1)

    execution = context.request.execution
    context.spools.fetch_files(file for index, _ in comparisons for file in source_pairs[index].source_files)
    with disable_opencv_threading(), track_progress("Comparing", len(comparisons), execution.progress) as advance:
        results = list(map_on_threads(is_reproduced, comparisons, execution.workers))
    return {comparison for comparison, is_equal in zip(comparisons, results, strict=True) if is_equal}


def _list_reproduction_jobs(pair: Pair, source_pair: SourcePair) -> Iterator[BuildRowJob]:
    """Yield each job that builds frames of the size of `pair` from `source_pair`, under the recorded settings."""
    unrotated_job = create_build_job(source_pair, pair.origin, pair.result.shift)
    if not pair.row:
        yield unrotated_job
        return
    size = pair.row.shard.schema.shape[1:]
    for job in (unrotated_job, replace(unrotated_job, is_rotated=True)):
        if job.uncropped_size == size:
            if not job.applies_measured_shift:
                yield job
        elif all(side <= limit for side, limit in zip(size, job.uncropped_size, strict=True)):
            yield replace(job, settings=replace(job.settings, crop=size))
