"""Recursive listing of a source directory."""

import os
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import WORK_DIRECTORY_NAME

from .archives.slices import is_archive_name
from .export_metadata import EXPORT_METADATA_FILENAME
from .model import BadFilesError, SourceFile
from .names import ROLES_BY_WORD, is_role_or_split_name, normalize_word, parse_split, split_path
from .readers import dispatch
from .tables.reader import TABLE_SUFFIXES

MAX_SOURCE_FILES = 1_000_000
_SUPPORTED_SUFFIXES = (*dispatch.FRAME_SUFFIXES, *TABLE_SUFFIXES, ".mat")
_IGNORED_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


class _SourceDirectory(NamedTuple):
    parts: tuple[str, ...]
    """The components of its path within the source, starting with the name of the source."""
    path: Path
    """Its path, with symbolic links unresolved."""
    is_symlink: bool = False


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, a lock file or an operating system's metadata."""
    return name.startswith((".", "~$")) or name.casefold() in _IGNORED_NAMES


def is_supported_path(parts: tuple[str, ...]) -> bool:
    """Return whether `parts` is the path of a frame file, a table or export metadata, with no ignored component."""
    filename = parts[-1]
    is_supported_type = filename.lower().endswith(_SUPPORTED_SUFFIXES) or filename == EXPORT_METADATA_FILENAME
    return is_supported_type and not any(map(is_ignored_name, parts))


def list_directory(root: Path) -> tuple[list[SourceFile], list[Path]]:
    """Return the supported files under `root` in sorted order, and the paths of its archives.

    Raise BadFilesError for broken links, pipes and devices whose names suggest that they belong to the source.
    """
    files = []
    archive_paths = []
    messages = []
    for directory, child in _walk_directory(root):
        path = directory.path / child.name
        # Extracting a Windows archive can leave backslashes in file names.
        name_parts = split_path(child.name) or (child.name,)
        is_supported = is_supported_path(name_parts[-1:])
        if child.is_file():
            if is_supported:
                resolved_path = "" if child.is_symlink() else child.path
                files.append(SourceFile.from_path(path, directory.parts + name_parts, resolved_path))
            elif is_archive_name(child.name):
                archive_paths.append(path)
        elif not path.exists():
            could_be_directory = "." not in child.name
            if is_supported or could_be_directory or is_archive_name(child.name):
                messages.append(f"{path}: a broken symbolic link; restore its target or remove it")
        elif is_supported:
            messages.append(f"{path}: a pipe or a device, not a file; replace it with a regular file")
        if len(files) > MAX_SOURCE_FILES:
            raise UdcsitError(f"{root}: a source may have at most {MAX_SOURCE_FILES:,} files")
    if messages:
        raise BadFilesError(*messages)
    return sorted(files, key=attrgetter("parts")), archive_paths


def _walk_directory(root: Path) -> Iterator[tuple[_SourceDirectory, os.DirEntry[str]]]:
    """Yield (parent, child) for every child under `root` that is not a directory.

    Symbolic links to directories are followed last, and only once. A link to a directory that was already visited is
    skipped, unless its name gives that directory a role or a split.
    """
    queue = deque([_SourceDirectory(_get_root_parts(root), root)])
    visited_paths = set()
    followed_links = set()
    while queue:
        directory = queue.popleft()
        resolved_path = directory.path.resolve()
        if directory.is_symlink:
            is_cycle = any(path.resolve().is_relative_to(resolved_path) for path in (directory.path.parent, root))
            is_duplicate = resolved_path in visited_paths and not is_role_or_split_name(directory.path.name)
            if is_cycle or is_duplicate:
                continue
        visited_paths.add(resolved_path)
        for child in _list_children(resolved_path):
            if not _is_directory(child):
                yield directory, child
                continue
            is_output_directory = (resolved_path / child.name / WORK_DIRECTORY_NAME).exists()
            if is_output_directory or child.path in followed_links:
                continue
            parts = (*directory.parts, child.name)
            subdirectory = _SourceDirectory(parts, directory.path / child.name, child.is_symlink())
            if subdirectory.is_symlink:
                followed_links.add(child.path)
                queue.append(subdirectory)
            else:
                queue.appendleft(subdirectory)


def _get_root_parts(root: Path) -> tuple[str, ...]:
    """Return the name of a source directory, preceded by its parent's if they are a split and a role: test/GT."""
    path = Path(os.path.normpath(root.absolute()))
    if normalize_word(path.name) in ROLES_BY_WORD and parse_split(path.parent.name, allow_other_words=False):
        return path.parent.name, path.name
    return (path.name,)


def _list_children(path: Path) -> list[os.DirEntry[str]]:
    with os.scandir(path) as iterator:
        children = [child for child in iterator if not is_ignored_name(child.name)]
    return sorted(children, key=attrgetter("name"))


def _is_directory(child: os.DirEntry[str]) -> bool:
    # `DirEntry.is_dir` needs no system call, but it raises OSError for a symbolic link loop.
    return Path(child).is_dir() if child.is_symlink() else child.is_dir()
