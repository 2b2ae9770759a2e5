"""The lifetime of spools, the directories that hold an archive's frames until their rows are written."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from ..model import SourceFile, SourcePair
from ..tables.reader import TABLE_SUFFIXES
from .reader import LISTING_FILENAME, Archive

_CLEARED_MARKER = "cleared"
"""The name of the empty file that marks a spool with only its listing and tables."""


class SpoolManager:
    """The spools of one build's archives, each in a subdirectory of `root`."""

    def __init__(self, root: Path, show_progress: bool = False, is_compact: bool = False) -> None:
        self._root = root
        self._show_progress = show_progress
        self._is_compact = is_compact
        self._archives_by_spool: dict[Path, Archive] = {}
        self._table_paths: set[Path] = set()
        self._reference_counts: Counter[Path] = Counter()

    def open_archive(self, slices: list[Path], can_defer: Callable[[SourceFile], bool]) -> list[SourceFile]:
        """Register the archive in `slices`, and return its files. See `Archive.list_files` for `can_defer`."""
        archive = Archive(slices, self._root, self._show_progress, self._is_compact)
        self._archives_by_spool[archive.spool_directory] = archive
        files = archive.list_files(can_defer)
        self._table_paths.update(file.path for file in files if file.suffix in TABLE_SUFFIXES)
        return files

    def fetch_files(self, files: Iterable[SourceFile]) -> None:
        """Extract the archive members among `files` that are not in their spool, which reads those archives again."""
        missing_paths = {path for path in self._get_spooled_paths(files) if _is_missing_or_empty(path)}
        for spool_directory in {path.parent for path in missing_paths}:
            (spool_directory / _CLEARED_MARKER).unlink(missing_ok=True)
            self._archives_by_spool[spool_directory].extract_files(missing_paths)

    def reserve_pairs(self, pairs: Iterable[SourcePair]) -> None:
        """Fetch the files of `pairs`, and count the references to each, since several pairs may share a GT."""
        files = [file for pair in pairs for file in pair.source_files]
        self._reference_counts = Counter(self._get_spooled_paths(files))
        self.fetch_files(files)

    def release_pair(self, pair: SourcePair) -> None:
        """Delete the spooled files of `pair` that neither another reserved pair nor source discovery needs."""
        # The listing fully describes arrays of Bayer planes, even if they are already aligned, as UDC-SIT's are.
        if _is_identified_by_content(pair) and not pair.lq.source_file.known_shape:
            return
        for path in self._get_spooled_paths(pair.source_files):
            self._reference_counts[path] -= 1
            if self._reference_counts[path] == 0:
                path.unlink(missing_ok=True)

    def measure_disk_usage(self) -> int:
        """Return the total size of the files in this build's spools, in bytes."""
        return sum(path.stat().st_size for directory in self._archives_by_spool for path in directory.iterdir())

    def clear_frames(self, pairs: Iterable[SourcePair]) -> None:
        """Delete all spooled frames, after a build of `pairs`.

        A spool's listing and tables are kept, so that a later build can skip the archive if it needs no frame from
        it. A spool is removed entirely if discovery reads its frames, or if an unfinished build left it.
        """
        content_files = [file for pair in pairs if _is_identified_by_content(pair) for file in pair.source_files]
        content_spools = {path.parent for path in self._get_spooled_paths(content_files)}
        for spool_directory in self._root.glob("*"):
            marker_path = spool_directory / _CLEARED_MARKER
            if spool_directory in self._archives_by_spool and spool_directory not in content_spools:
                for path in list(spool_directory.iterdir()):
                    if path.name != LISTING_FILENAME and path not in self._table_paths:
                        path.unlink()
                marker_path.touch()
            elif not marker_path.exists():
                shutil.rmtree(spool_directory)

    def _get_spooled_paths(self, files: Iterable[SourceFile]) -> list[Path]:
        """Return the paths of the archive members among `files`."""
        return [file.path for file in files if file.path.parent in self._archives_by_spool]


def _is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or path.stat().st_size == 0


def _is_identified_by_content(pair: SourcePair) -> bool:
    """Return whether discovery may read the files of `pair`, as it does to identify datasets other than UDC-SIT."""
    lq_file = pair.lq.source_file
    return pair.is_aligned or (lq_file.suffix == ".npy" and not lq_file.known_shape)
