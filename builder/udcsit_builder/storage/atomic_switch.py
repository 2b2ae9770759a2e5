"""Atomic replacement of several small files.

`load_from_disk` reads one shard list for each split, so replacing the lists one at a time could expose a mixture of two
revisions. Instead, each file temporarily becomes a symlink through `.switch/current`, which points to `.switch/old`.
One rename repoints `current` to `.switch/new`, and the new files then replace the symlinks.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from udcsit_datasets.io.files import flush_to_disk, write_file

_SWITCH_DIRECTORY = ".switch"


def switch_files(directory: Path, files: Mapping[str, str], entry_point: str) -> None:
    """Replace files in `directory` in one step.

    Args:
        directory: The directory that contains the files.
        files: The new content of each file, by relative path.
        entry_point: The file that readers open first. Where symlinks cannot be used, it is deleted until all other
            files are new.
    """
    old_contents = {name: (directory / name).read_bytes() for name in files if (directory / name).is_file()}
    new_contents = {name: text.encode() for name, text in files.items() if text.encode() != old_contents.get(name)}
    if not new_contents:
        return
    # The entry point is always replaced, and must be last.
    new_contents.pop(entry_point, None)
    new_contents[entry_point] = files[entry_point].encode()

    # Write every file before using any, in case the disk is full.
    switch_directory = directory / _SWITCH_DIRECTORY
    for version, contents in (("old", old_contents), ("new", new_contents)):
        for name in new_contents.keys() & contents.keys():
            write_file(switch_directory / version / name, contents[name])
    for path in (*switch_directory.rglob("*"), switch_directory):
        flush_to_disk(path)

    # A relative symlink would resolve incorrectly in a directory that is itself a symlink.
    has_symlinked_parent = any((directory / name).parent.is_symlink() for name in new_contents)
    if not has_symlinked_parent and _try_create_current_link(switch_directory):
        _switch_by_symlink(directory, new_contents)
    else:
        _switch_by_rename(directory, new_contents, entry_point)
    finish_switch(directory)


def finish_switch(directory: Path) -> None:
    """Replace the symlinks of a completed or interrupted switch with the files that they resolve to, old or new."""
    switch_directory = directory / _SWITCH_DIRECTORY
    if not switch_directory.exists():
        return
    symlinks = [path for path in (*directory.glob("*"), *directory.glob("[!.]*/*")) if path.is_symlink()]
    names = [str(path.relative_to(directory)) for path in symlinks if _SWITCH_DIRECTORY in path.readlink().parts]
    for name in names:
        target = switch_directory / "current" / name
        if target.exists():
            target.replace(directory / name)
        else:
            (directory / name).unlink()
    _flush_parents(directory, names)
    shutil.rmtree(switch_directory)


def _try_create_current_link(switch_directory: Path) -> bool:
    """Point `current` to the old files. Return False if the file system does not support symlinks."""
    try:
        (switch_directory / "current").symlink_to("old")
    except OSError:
        return False
    return True


def _switch_by_symlink(directory: Path, names: Collection[str]) -> None:
    switch_directory = directory / _SWITCH_DIRECTORY
    temporary_link = switch_directory / "link"

    def replace_with_symlink(path: Path, target: Path) -> None:
        temporary_link.symlink_to(os.path.relpath(target, path.parent))
        temporary_link.replace(path)

    for name in names:
        replace_with_symlink(directory / name, switch_directory / "current" / name)
    _flush_parents(directory, names)
    replace_with_symlink(switch_directory / "current", switch_directory / "new")
    flush_to_disk(switch_directory)


def _switch_by_rename(directory: Path, names: Collection[str], entry_point: str) -> None:
    (directory / entry_point).unlink(missing_ok=True)
    flush_to_disk(directory)
    for name in names:
        (directory / _SWITCH_DIRECTORY / "new" / name).replace(directory / name)
    _flush_parents(directory, names)


def _flush_parents(directory: Path, names: Iterable[str]) -> None:
    for parent in {directory, *((directory / name).parent for name in names)}:
        flush_to_disk(parent)
