"""The detect settings stage: completing each origin with the settings that only the files can show.

It detects whether float values lie in [0, 1], whether the frames have to be shifted and cropped, and which frames have
to be rotated so that each split has one size. Pairs that have the same source and origin get the same settings.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.image.filters import disable_opencv_threading

from ..alignment.crop import Size, compute_crop_size
from ..concurrency import map_on_threads
from ..sources.archives.spools import SpoolManager
from ..sources.model import Frame, map_collecting_errors
from ..sources.readers import camera, levels
from ..sources.readers.dispatch import apply_read_options
from ..storage.reader import StoredRow
from .context import BuildContext
from .jobs import BuildRowJob, compute_job_key, create_build_job
from .pair import Origin, PlannedPair
from .reconcile import Reconciliation
from .rows import measure_row_alignment
from .settings import Settings

logger = logging.getLogger("udcsit")

_SAMPLE_SIZE = 4
_MIN_SIGNIFICANT_SHIFT = 0.75
"""In pixels. Frames that were aligned to integer shifts measure up to 0.5 apart, and slightly more with noise."""
_SHIFT_SETTINGS = {"needs_shifts": True}
_UNIT_RANGE_SETTINGS = {"dtype": "float32", "white_level": 1.0}


class _PairGroup(NamedTuple):
    """The key of the pairs that have one source and one origin, and so are read and cropped alike."""

    source: str
    origin: Origin


type _DetectedSettings = dict[_PairGroup, Mapping[str, Any]]


@dataclass(frozen=True)
class ConfiguredPairs:
    """The reconciled pairs with their complete settings, and the jobs that follow from those."""

    reconciliation: Reconciliation
    job_keys: Mapping[PlannedPair, str]
    """The job key of each pair that is to be stored and has no row."""
    build_jobs: Mapping[PlannedPair, BuildRowJob]
    """The jobs of those pairs, except for the ones that had a result in the build cache."""
    existing_sizes: Mapping[PlannedPair, Size]
    """The frame size of each pair that is to be stored and has a row, in a dataset or in a staged shard."""


def detect_settings(reconciliation: Reconciliation, context: BuildContext) -> ConfiguredPairs:
    """Read the headers of the pairs to build and the pixels of a sample, and complete the pairs' settings."""
    configured = _create_jobs(reconciliation, context)
    if not context.request.is_repair_only:
        with disable_opencv_threading():
            # Each detector sees the settings that the earlier ones have found.
            for detector in (_detect_levels, _detect_sampled_shifts, _detect_size_mismatches):
                if detected := detector(configured, context):
                    configured = _create_jobs(_apply_settings(configured.reconciliation, detected), context)
    rotated_count = sum(job.is_rotated for job in configured.build_jobs.values())
    logger.info("detect settings: %d rows to build from files, %d rotated", len(configured.build_jobs), rotated_count)
    return configured


def detect_measured_shifts(configured: ConfiguredPairs, rows: Mapping[PlannedPair, StoredRow]) -> Reconciliation | None:
    """Return the pairs with `needs_shifts` set where the built `rows` show shifts that the sample missed, or None."""
    detected: _DetectedSettings = {}
    for group, pairs in _group_pairs(filter(_may_stay_uncropped, rows)).items():
        has_new_rows = not all(pair.row for pair in pairs)
        if has_new_rows and _has_significant_shifts(rows[pair].values for pair in pairs):
            detected[group] = _SHIFT_SETTINGS
    return _apply_settings(configured.reconciliation, detected) if detected else None


def _get_group(pair: PlannedPair) -> _PairGroup:
    return _PairGroup(pair.source.source if pair.source else "", pair.origin)


def _group_pairs(pairs: Iterable[PlannedPair]) -> dict[_PairGroup, list[PlannedPair]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[_get_group(pair)].append(pair)
    return groups


def _apply_settings(reconciliation: Reconciliation, detected: _DetectedSettings) -> Reconciliation:
    """Update the origin of each pair of the detected groups that has files, and clear its result."""
    origins = {}
    for group, settings in detected.items():
        logger.info("detect settings: %s for %s", settings, group.source or "the pairs")
        origins[group] = replace(group.origin, settings=replace(group.origin.settings, **settings))
    pairs = []
    for pair in reconciliation.pairs:
        origin = origins.get(_get_group(pair), pair.origin)
        if pair.source and origin != pair.origin:
            pair = replace(pair, origin=origin).clear_result()
        pairs.append(pair)
    return replace(reconciliation, pairs=pairs)


# Jobs and rotation


def _create_jobs(reconciliation: Reconciliation, context: BuildContext) -> ConfiguredPairs:
    """Create a job for each pair that has no result under its current settings. This reads the files' headers."""
    included_pairs = [pair for pair in reconciliation.pairs if not pair.is_excluded]
    job_keys = {pair: compute_job_key(pair) for pair in included_pairs if not pair.row}
    existing_sizes = {}
    for pair in included_pairs:
        row = pair.row or context.cache.staged_rows.get(job_keys[pair])
        if row:
            existing_sizes[pair] = row.shard.schema.shape[1:]
    sources = {pair: pair.source for pair, key in job_keys.items() if pair.source and not context.cache.has_result(key)}
    if context.request.dry_run:
        context.spools.fetch_files(
            file for source in sources.values() for file in source.source_files if not file.known_shape
        )
    else:
        context.spools.reserve_pairs(sources.values())
    jobs = map_collecting_errors(lambda pair: create_build_job(sources[pair], pair.origin, pair.shift), sources)
    build_jobs = _unify_orientations(dict(zip(sources, jobs, strict=True)), existing_sizes)
    return ConfiguredPairs(reconciliation, job_keys, build_jobs, existing_sizes)


def _unify_orientations(
    jobs: Mapping[PlannedPair, BuildRowJob], existing_sizes: Mapping[PlannedPair, Size]
) -> dict[PlannedPair, BuildRowJob]:
    """Rotate jobs by 90° to the size of their split's existing rows or, failing that, to the more common size."""
    sizes = {pair: _get_row_size(job) for pair, job in jobs.items()} | dict(existing_sizes)
    size_counts = Counter(sizes.values())
    split_sizes = {(pair.split, size) for pair, size in sizes.items() if size}
    existing_split_sizes = {(pair.split, size) for pair, size in existing_sizes.items()}

    def get_priority(split: str, size: Size | None) -> tuple[Any, ...]:
        if (split, size) not in split_sizes:
            return ()
        return (split, size) in existing_split_sizes, size_counts[size], size

    def select_orientation(pair: PlannedPair, job: BuildRowJob) -> BuildRowJob:
        if job.source_pair.is_aligned or len(size_counts) == 1:
            return job
        rotated_job = replace(job, is_rotated=True)
        rotated_priority = get_priority(pair.split, _get_row_size(rotated_job))
        return rotated_job if rotated_priority > get_priority(pair.split, sizes[pair]) else job

    return {pair: select_orientation(pair, job) for pair, job in jobs.items()}


def _get_row_size(job: BuildRowJob) -> Size | None:
    """Return the size of the job's frames, or None if the crop does not fit in this orientation."""
    try:
        return job.schema.shape[1:]
    except UdcsitError:
        return None


def _fetch_sample(jobs: Sequence[BuildRowJob], spools: SpoolManager) -> list[BuildRowJob]:
    """Return up to `_SAMPLE_SIZE` evenly spaced jobs, after spooling their files."""
    indices = np.linspace(0, len(jobs) - 1, min(_SAMPLE_SIZE, len(jobs))).astype(int)
    sample = [jobs[index] for index in indices]
    spools.fetch_files(file for job in sample for file in job.source_pair.source_files)
    return sample


# Levels


def _detect_levels(configured: ConfiguredPairs, context: BuildContext) -> _DetectedSettings:
    """Detect the levels of each group that has no rows yet. The others were checked when their rows were built."""
    checked_groups = {_get_group(pair) for pair in configured.existing_sizes}
    explicit_names = [name for name, value in context.request.explicit_settings.items() if str(value) != "auto"]
    detected: _DetectedSettings = {}
    for group, pairs in _group_pairs(configured.build_jobs).items():
        if group in checked_groups:
            continue
        jobs = [configured.build_jobs[pair] for pair in pairs if _has_unknown_levels(configured.build_jobs[pair])]
        if jobs and (settings := _detect_group_levels(jobs, explicit_names, context.spools)):
            detected[group] = settings
    return detected


def _has_unknown_levels(job: BuildRowJob) -> bool:
    is_8_bit_image = job.header.dtype == "uint8" and job.header.shape[0] != 4
    is_camera_raw = job.source_pair.lq.source_file.suffix in camera.RAW_SUFFIXES
    return not (job.source_pair.is_aligned or is_8_bit_image or is_camera_raw)


def _detect_group_levels(
    jobs: Sequence[BuildRowJob], explicit_names: Collection[str], spools: SpoolManager
) -> Mapping[str, Any]:
    """Return the settings for values in [0, 1] if a sample of `jobs` has those, and otherwise none.

    Raises:
        UdcsitError: If the values contradict a setting that is not among the user's `explicit_names`.
    """
    sample = _fetch_sample(jobs, spools)
    settings = replace(jobs[0].settings, dtype="float32")
    sample_frames = map_on_threads(lambda job: _read_frames(job, settings), sample)
    frames_by_name = dict(zip([job.input_name for job in sample], sample_frames, strict=True))
    readable_pairs = [pair_frames for pair_frames in frames_by_name.values() if pair_frames]
    frames = [frame for pair_frames in readable_pairs for frame in pair_frames]
    detected = {}
    if settings.white_level in (None, 1) and levels.has_unit_range(frames):
        detected = _UNIT_RANGE_SETTINGS
        settings = replace(settings, white_level=1.0)
        frames = [Frame(pixels, replace(encoding, white_level=1.0)) for pixels, encoding in frames]

    bayer_frames = [pair_frames[0] for pair_frames in readable_pairs if len(pair_frames[0].pixels) == 4]
    contradictions: list[str] = []
    if frames and "white_level" not in explicit_names:
        contradictions += levels.find_white_level_conflicts(frames, _iterate_all_frames(jobs, settings, spools))
    if bayer_frames and "planes" not in explicit_names:
        contradictions += levels.find_plane_order_conflicts(bayer_frames)
    if bayer_frames and settings.black_level is None:
        contradictions += levels.find_black_level_conflicts(bayer_frames)
    if contradictions:
        brightest_name = max(frames_by_name, key=lambda name: _get_max_value(frames_by_name[name]))
        lines = [f"{jobs[0].source_pair.source} (such as {brightest_name}): its values do not fit what was assumed."]
        lines += [f"It {contradiction}." for contradiction in contradictions]
        raise UdcsitError("\n  ".join(lines))
    return detected


def _read_frames(job: BuildRowJob, settings: Settings) -> list[Frame]:
    """Return the job's frames, the input last, or none if a file is invalid. The execute stage reports such files."""
    try:
        return [file.read_frame() for file in reversed(apply_read_options(job.source_pair, settings).frame_readers)]
    except UdcsitError:
        return []


def _iterate_all_frames(jobs: Sequence[BuildRowJob], settings: Settings, spools: SpoolManager) -> Iterator[Frame]:
    """Yield the frames of all `jobs`. No file is spooled or read until the first frame is requested."""
    spools.fetch_files(file for job in jobs for file in job.source_pair.source_files)
    for frames in map_on_threads(lambda job: _read_frames(job, settings), jobs):
        yield from frames


def _get_max_value(frames: Sequence[Frame]) -> float:
    return max((frame.pixels.max() for frame in frames), default=0)


# Shifts and cropping


def _may_stay_uncropped(pair: PlannedPair) -> bool:
    """Return whether `pair` is a user's own pair that `align="auto"` stores uncropped unless it finds shifts."""
    source = pair.source
    if not (source and source.gt) or source.is_aligned or pair.origin.is_official or pair.is_excluded:
        return False
    return pair.origin.settings.is_automatic and not pair.origin.settings.needs_shifts


def _has_significant_shifts(measurements: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether one measured shift is significant and has no alignment warning, or most are significant."""
    measured = [values for values in measurements if values.get("shift")]
    shifted = [values for values in measured if max(map(abs, values["shift"])) >= _MIN_SIGNIFICANT_SHIFT]
    return any(not values["doubt"] for values in shifted) or 2 * len(shifted) > len(measured)


def _detect_sampled_shifts(configured: ConfiguredPairs, context: BuildContext) -> _DetectedSettings:
    """Detect the groups that have an annotated shift, or a significant shift in a sample.

    The execute stage measures the other pairs, for `detect_measured_shifts`.
    """
    detected: _DetectedSettings = {}
    for group, pairs in _group_pairs(filter(_may_stay_uncropped, configured.build_jobs)).items():
        has_annotated_shift = any(pair.shift not in (None, (0, 0)) for pair in pairs)
        jobs = [configured.build_jobs[pair] for pair in pairs]
        if has_annotated_shift or _is_sample_shifted(jobs, context.spools):
            detected[group] = _SHIFT_SETTINGS
    return detected


def _is_sample_shifted(jobs: Sequence[BuildRowJob], spools: SpoolManager) -> bool:
    def measure_job(job: BuildRowJob) -> dict[str, Any]:
        try:
            return measure_row_alignment(job)
        except UdcsitError:  # the execute stage reports it
            return {}

    return _has_significant_shifts(map_on_threads(measure_job, _fetch_sample(jobs, spools)))


def _detect_size_mismatches(configured: ConfiguredPairs, context: BuildContext) -> _DetectedSettings:
    """Detect the groups that need no shifts, but that have the size of the rest of their split only if cropped."""
    job_sizes = map_collecting_errors(lambda job: job.schema.shape[1:], configured.build_jobs.values())
    sizes = dict(zip(configured.build_jobs, job_sizes, strict=True)) | dict(configured.existing_sizes)
    pairs_by_split = defaultdict(list)
    for pair in sizes:
        pairs_by_split[pair.split].append(pair)
    detected: _DetectedSettings = {}
    for pairs in pairs_by_split.values():
        if len({sizes[pair] for pair in pairs}) == 1:
            continue
        cropped_sizes = {pair: _get_cropped_size(pair, sizes[pair]) for pair in pairs if _may_stay_uncropped(pair)}
        if len({cropped_sizes.get(pair, sizes[pair]) for pair in pairs}) == 1:
            detected |= {_get_group(pair): _SHIFT_SETTINGS for pair in cropped_sizes}
    return detected


def _get_cropped_size(pair: PlannedPair, size: Size) -> Size:
    """Return the size after cropping for `max_shift`, or `size` if the frames are too small for that."""
    try:
        return compute_crop_size(size, pair.origin.settings.max_shift)
    except UdcsitError:
        return size
