"""The corrections that the report can offer: the commands that apply them, and the shifts that `udcsit build` accepts.

Both depend on the source files that a dataset's pairs were built from, which the workspace's index locates.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import OriginRecord
from udcsit_datasets.io.revisions import Revision, is_dataset

from ...alignment.crop import Size, compute_crop_origin, compute_crop_size
from ...concurrency import map_on_threads
from ...pipeline.settings import Settings
from ...sources.archives.spools import SpoolManager
from ...sources.discovery import discover_pairs, list_sources
from ...sources.layouts import KNOWN_CREDITS
from ...sources.model import SourceFile, SourcePair
from ...sources.official import OFFICIAL_SHAPE, UDCSIT_CREDIT
from ...sources.readers.dispatch import ReadOptions
from ...sources.tables.reader import TABLE_SUFFIXES
from ...storage.repair import (
    find_source_commands,
    format_rebuild_command,
    plan_intermediate_datasets,
    resolve_source_commands,
)
from ...storage.workspace import CommandArgument, Workspace

_SOURCE_PLACEHOLDER = "SOURCE"
_CROP_MULTIPLE = 32


def compose_override_commands(revision: Revision, dataset_argument: str, annotation_path: str) -> dict[str, object]:
    """Compose the commands that apply an annotation file of overrides.

    Args:
        revision: The dataset.
        dataset_argument: The dataset as the user named it.
        annotation_path: The path of the annotation file.

    Returns:
        `withoutFiles`, for labels and drops; `withFiles`, which also reads the pairs' sources, for shifts and restored
        pairs; `withPlaceholder`, which has SOURCE instead of those; and `hasAllSources`, whether all are known.
    """
    directory = revision.directory
    pair_ids = {pair.id for pair in revision.manifest.pairs}
    source_commands = find_source_commands(directory, pair_ids) or []
    build_arguments, other_commands = resolve_source_commands(directory, source_commands)
    # The source of a copied dataset is the original dataset, but a shift needs the original's source files.
    listed_arguments = {argument for arguments in build_arguments for argument in arguments}
    for source in _find_original_sources(directory, pair_ids):
        if not listed_arguments.issuperset(source.paths):
            build_arguments.append(source.arguments)

    relative_directory = Path(os.path.relpath(directory.parent), directory.name)
    relative_commands = [_relativize_paths(command) for command in other_commands]
    intermediates = plan_intermediate_datasets(relative_directory, relative_commands)
    sources: list[CommandArgument] = list(intermediates)
    for arguments in build_arguments:
        sources += _relativize_paths(arguments)

    def compose_command(source_arguments: Sequence[CommandArgument]) -> str:
        return format_rebuild_command(
            revision, dataset_argument, "--overrides", annotation_path, sources=source_arguments
        )

    return {
        "withoutFiles": compose_command([]),
        "withFiles": " && ".join([*intermediates.values(), compose_command(sources or [_SOURCE_PLACEHOLDER])]),
        "withPlaceholder": compose_command([_SOURCE_PLACEHOLDER]),
        "hasAllSources": bool(source_commands),
    }


def _relativize_paths(arguments: Iterable[CommandArgument]) -> list[CommandArgument]:
    """Make each `Path` among `arguments` relative to the working directory."""
    return [os.path.relpath(argument) if isinstance(argument, Path) else argument for argument in arguments]


class ShiftConstraints:
    """The constraints on new shifts in one dataset, so that the page offers only shifts that a build accepts."""

    def __init__(self, revision: Revision) -> None:
        manifest = revision.manifest
        self._manifest = manifest
        self._origin_indices = {(pair.split, pair.id): pair.origin for pair in manifest.pairs}
        self._origin_settings = [Settings.from_record(origin.settings) for origin in manifest.origins]
        sources = _find_original_sources(revision.directory, {pair.id for pair in manifest.pairs})
        self._ids_with_source_files = {pair_id for source in sources for pair_id in source.pair_ids}
        cropped_ids = {pair.id for pair in manifest.pairs if not _is_uncropped(self._origin_settings[pair.origin])}
        self._source_sizes = _read_source_sizes(sources, cropped_ids)

    def describe_pair(self, card: Mapping[str, Any]) -> dict[str, Any]:
        """Compute the fields with which the page edits a pair's shift.

        Args:
            card: The pair's card, with `split`, `id` and `shiftOverride`, and any `appliedShift` and measured `shift`.

        Returns:
            `shiftLimit`, the largest (|dy|, |dx|), if a shift can be set; `cropOptions`, the options that a non-zero
            shift needs; `automaticShift`, which is applied once an override is removed, if that is known;
            `hasSourceFiles`; `isWarped`; and `isGenerated`, for a simulated pair that has no source files. A field
            that does not apply is omitted, and a pair that has no recorded origin gets none.
        """
        origin_index = self._origin_indices.get((card["split"], card["id"]))
        if origin_index is None:
            return {}
        origin = self._manifest.origins[origin_index]
        settings = self._origin_settings[origin_index]
        has_source_files = card["id"] in self._ids_with_source_files
        is_generated = any(credit.simulated and credit not in KNOWN_CREDITS for credit in origin.credits)
        if is_generated and not has_source_files:
            return {"isGenerated": True}

        fields = {"hasSourceFiles": has_source_files, "isWarped": settings.warp != "none"}
        frame_size = self._get_frame_size(card["split"])
        if _is_uncropped(settings):
            return fields | _plan_crop(origin, settings, frame_size)
        source_sizes = self._source_sizes.get(card["id"], [])
        if not source_sizes and UDCSIT_CREDIT in origin.credits:
            source_sizes = [OFFICIAL_SHAPE[1:]]
        applied_shift = card.get("appliedShift") or (0, 0)
        return fields | {
            "shiftLimit": _compute_shift_limit(settings, frame_size, source_sizes, applied_shift),
            "automaticShift": _get_automatic_shift(settings, card),
        }

    def _get_frame_size(self, split: str) -> Size:
        """Return the stored (height, width) of `split` or, if all its pairs are excluded, of the first split."""
        splits = self._manifest.splits
        first_split = next(iter(splits.values()))
        return splits.get(split, first_split).shape[1:]


def _is_uncropped(settings: Settings) -> bool:
    if settings.crop:
        return False
    return settings.align == "none" or (settings.is_automatic and not settings.needs_shifts)


def _plan_crop(origin: OriginRecord, settings: Settings, frame_size: Size) -> dict[str, Any]:
    """Choose the crop that gives uncropped frames a margin of at least `max_shift`, if they are large enough."""
    inner_size = [length - 2 * settings.max_shift for length in frame_size]
    if min(inner_size) < 1:
        return {"shiftLimit": (0, 0)}
    height, width = (length if length < _CROP_MULTIPLE else length - length % _CROP_MULTIPLE for length in inner_size)
    options = f"--crop {height}x{width}"
    if settings.align == "none" or any(credit in KNOWN_CREDITS for credit in origin.credits):
        options = f"--align none {options}"
    return {"shiftLimit": compute_crop_origin(frame_size, (height, width)), "cropOptions": options}


def _compute_shift_limit(
    settings: Settings, frame_size: Size, source_sizes: Sequence[Size], applied_shift: tuple[int, int]
) -> Size:
    """Return the smallest margins around a crop of `frame_size`, or a lower bound if no source size gives that crop."""
    min_margin = 0 if settings.align == "none" else settings.max_shift

    def compute_margin(source_size: Size) -> Size | None:
        for oriented_size in (source_size, source_size[::-1]):  # A build rotates a frame only if it must.
            with suppress(UdcsitError):
                if compute_crop_size(oriented_size, min_margin, settings.crop) == frame_size:
                    return compute_crop_origin(oriented_size, frame_size)
        return None

    margins = [margin for margin in map(compute_margin, source_sizes) if margin]
    if not margins:
        applied_dy, applied_dx = applied_shift
        return max(min_margin, abs(applied_dy)), max(min_margin, abs(applied_dx))
    return min(dy for dy, _ in margins), min(dx for _, dx in margins)


def _get_automatic_shift(settings: Settings, card: Mapping[str, Any]) -> list[int] | None:
    """Return the shift that a build applies once the pair's override is removed, or None if that is not known."""
    if not card["shiftOverride"] or not card.get("shift") or settings.align not in ("auto", "dft"):
        return None
    shift = [round(value) for value in card["shift"]]
    return shift if max(map(abs, shift)) <= settings.max_shift else None


@dataclass(frozen=True)
class _OriginalSource:
    """The inputs of an earlier `udcsit build`, without the built datasets among them.

    Attributes:
        paths: Its positional arguments.
        pair_lists: The values of `--pairs`.
        pair_ids: The pairs whose frames it supplied.
    """

    paths: tuple[Path, ...]
    pair_lists: tuple[Path, ...]
    pair_ids: frozenset[str]

    @property
    def arguments(self) -> list[CommandArgument]:
        """Its command-line arguments."""
        return [*self.paths, *(argument for path in self.pair_lists for argument in ("--pairs", path))]


def _find_original_sources(
    directory: Path, pair_ids: Collection[str], visited_datasets: Collection[Path] = ()
) -> list[_OriginalSource]:
    """Find the source files of some pairs, following copies of a dataset back to the original.

    Args:
        directory: The dataset.
        pair_ids: The pairs whose source files are needed.
        visited_datasets: The datasets that led to this one, which are not searched again.

    Returns:
        The sources that still exist on this machine.
    """
    sources = []
    for source_command in Workspace(directory).read_index().suppliers:
        supplied_ids = set(source_command.ids).intersection(pair_ids)
        if source_command.command != "build" or not find_source_commands(directory, supplied_ids):
            continue
        arguments = source_command.resolve_arguments(directory)
        options_start = arguments.index("--pairs") if "--pairs" in arguments else len(arguments)
        paths = [argument for argument in arguments[:options_start] if isinstance(argument, Path)]
        pair_lists = tuple(argument for argument in arguments[options_start:] if isinstance(argument, Path))
        dataset_paths = list(filter(is_dataset, paths))
        other_paths = tuple(path for path in paths if path not in dataset_paths)
        if other_paths:
            sources.append(_OriginalSource(other_paths, pair_lists, frozenset(supplied_ids)))
        for dataset_path in dataset_paths:
            if dataset_path not in visited_datasets:
                sources += _find_original_sources(dataset_path, supplied_ids, {directory, *visited_datasets})
    return sources


def _read_source_sizes(sources: Collection[_OriginalSource], pair_ids: Collection[str]) -> dict[str, list[Size]]:
    """Read the uncropped frame sizes of some pairs from their file headers.

    Args:
        sources: The sources to search. Archives and unreadable files are skipped.
        pair_ids: The pairs whose sizes are needed.

    Returns:
        For each id, the (height, width) of every source pair that has it.
    """
    source_pairs = [
        source_pair
        for source in sources
        if not source.pair_ids.isdisjoint(pair_ids)
        for source_pair in _list_source_pairs(source)
        if source_pair.id in pair_ids
    ]
    sizes = defaultdict(list)
    for source_pair, size in zip(source_pairs, map_on_threads(_read_frame_size, source_pairs), strict=True):
        if size:
            sizes[source_pair.id].append(size)
    return dict(sizes)


class _ArchiveSkippingSpools(SpoolManager):
    """Spools that list every archive as empty, since listing an archive decompresses all of it."""

    def open_archive(self, slices: list[Path], can_defer: Callable[[SourceFile], bool]) -> list[SourceFile]:
        """Return no files."""
        return []


def _list_source_pairs(source: _OriginalSource) -> list[SourcePair]:
    """Return the pairs of `source` that are not in archives, or no pairs if it cannot be read."""
    table_paths = [path for path in source.paths if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]
    try:
        listings = list_sources(source.paths, _ArchiveSkippingSpools(Path()), lambda _: True)
        listings = [listing for listing in listings if listing.files]
        return list(discover_pairs(listings, ReadOptions(), [*source.pair_lists, *table_paths], (), {}).pairs)
    except UdcsitError, OSError:
        return []


def _read_frame_size(source_pair: SourcePair) -> Size | None:
    try:
        return source_pair.lq.read_header().shape[1:]
    except UdcsitError, OSError:
        return None
