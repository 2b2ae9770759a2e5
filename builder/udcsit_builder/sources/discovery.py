"""Source discovery: lists the files of every source argument, and finds the pairs and annotations among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import normalize_filename

from .archives.slices import group_slices, is_archive_name
from .archives.spools import SpoolManager
from .directory import list_directory
from .export_metadata import find_exported_pairs
from .layouts import KNOWN_LAYOUTS, plain
from .model import SourceFile, SourcePair
from .names import is_role_or_split_name
from .official import is_official_annotation_file, is_official_archive
from .pairing import find_split
from .readers.dispatch import ReadOptions
from .tables.annotations import AnnotationRecord, read_annotations
from .tables.pair_list import is_in_table_directory, read_pair_list
from .tables.reader import TABLE_SUFFIXES, NoHeaderError


@dataclass(frozen=True)
class SourceListing:
    """The files of one directory or archive, and the source argument that led to them."""

    source: Path
    files: list[SourceFile]
    is_archive: bool = False


@dataclass(frozen=True)
class DiscoveryResult:
    """The pairs and annotations in the sources."""

    pairs: Sequence[SourcePair] = ()
    annotations: Sequence[AnnotationRecord] = ()
    """The records of the annotation files that the sources contain."""
    is_official: bool = False
    """Whether the sources include UDC-SIT's annotation file or archive."""


def list_sources(
    paths: Sequence[Path], spools: SpoolManager, can_defer: Callable[[SourceFile], bool]
) -> list[SourceListing]:
    """List the files of the directories, archives and pair lists in `paths`.

    An archive's frames for which `can_defer` returns True are listed but not spooled.
    """
    listings = []
    # Several arguments may lead to one slice. Its resolved path maps to a (slice path, source) tuple for each.
    references: dict[Path, list[tuple[Path, Path]]] = defaultdict(list)
    for path in paths:
        _validate_source_path(path)
        if path.is_dir():
            files, archive_paths = list_directory(path)
            listings.append(SourceListing(path, files))
            for slice_path in _select_archives(archive_paths, files):
                references[slice_path.resolve()].append((slice_path, path))
        elif is_archive_name(path.name):
            references[path.resolve()].insert(0, (path, path))  # an explicit argument takes precedence
        elif path.suffix.lower() in TABLE_SUFFIXES:
            listings.append(SourceListing(path, _list_table_directory(path)))
        else:
            raise UdcsitError(f"{path}: not a directory, a tar or zip archive, or a table of pairs")

    sources_by_slice = {}
    for slice_references in references.values():
        first_path, _ = slice_references[0]
        sources_by_slice[first_path] = [source for _, source in slice_references]
    copy_keys = {_make_copy_key(file) for listing in listings for file in listing.files}
    return listings + _list_archives(
        sources_by_slice, spools, lambda member: can_defer(member) or _make_copy_key(member) in copy_keys
    )


def _validate_source_path(path: Path) -> None:
    if not path.exists():
        message = f"{path}: no such file or directory"
        if len(path.parts) == 2 and not path.suffix:
            message += f". If it is on the Hub, give its tag too: {path}@TAG"
        raise UdcsitError(message)
    if not path.is_dir() and not path.is_file():
        raise UdcsitError(f"{path}: a pipe or a device; save its content as a file first")


def _select_archives(archive_paths: list[Path], other_files: Iterable[SourceFile]) -> list[Path]:
    """Return the archives of a directory that are sources. A bare .gz file is one only if there are no frames."""
    if all(file.suffix in TABLE_SUFFIXES for file in other_files):
        return archive_paths
    return [path for path in archive_paths if re.search(r"\.(tar|tgz|zip)", path.name, re.IGNORECASE)]


def _list_table_directory(table_path: Path) -> list[SourceFile]:
    """List the directory of a pair list. Its frames may be at any depth, but tables in subdirectories are unrelated."""
    files, _ = list_directory(table_path.parent)
    return [file for file in files if file.suffix not in TABLE_SUFFIXES or Path(file.name).parent == table_path.parent]


def _list_archives(
    sources_by_slice: Mapping[Path, Sequence[Path]], spools: SpoolManager, can_defer: Callable[[SourceFile], bool]
) -> list[SourceListing]:
    """Return one listing for every combination of an archive and a source argument that leads to it."""
    listings = []
    for slices in group_slices(sources_by_slice):
        members = spools.open_archive(slices, can_defer)
        for source in sources_by_slice[slices[0]]:
            prefix = _get_member_prefix(slices[0], source)
            files = [replace(member, parts=(*prefix, *member.parts)) for member in members]
            listings.append(SourceListing(source, files, is_archive=True))
    return listings


def _get_member_prefix(archive_path: Path, source: Path) -> list[str]:
    """Return the names outside an archive that may give its members a split or a role: test/pairs.tar, GT.zip."""
    prefix = []
    if source in archive_path.parents:
        prefix.append(source.resolve().name)
        prefix.extend(archive_path.relative_to(source).parts[:-1])
    archive_stem = archive_path.name.partition(".")[0]
    if is_role_or_split_name(archive_stem):
        prefix.append(archive_stem)
    return prefix


def find_copy_candidates(listings: Sequence[SourceListing]) -> list[tuple[SourceFile, SourceFile]]:
    """Return (archive member, file) for every member whose name suggests that the file is its extracted copy."""
    extracted_files = {
        _make_copy_key(file): file for listing in listings if not listing.is_archive for file in listing.files
    }
    members = (member for listing in listings if listing.is_archive for member in listing.files)
    candidates = []
    for member in members:
        if extracted_file := extracted_files.get(_make_copy_key(member)):
            candidates.append((member, extracted_file))
    return candidates


def _make_copy_key(file: SourceFile) -> tuple[str | None, ...]:
    """Return the split, the parent's name and the file name, which a member shares with its extracted copy."""
    return find_split(file), *file.casefolded_directory[-1:], normalize_filename(file.parts[-1])


def discover_pairs(
    listings: Sequence[SourceListing],
    options: ReadOptions,
    pair_list_paths: Sequence[Path],
    override_paths: Sequence[Path],
    copies: Mapping[str, str],
) -> DiscoveryResult:
    """Find the pairs in `listings` and read their annotation files. Raise UdcsitError if a source has neither.

    `copies` maps the stat fingerprint of an archive member to that of its extracted copy, which replaces it.
    The files in `override_paths` are not read as a source's annotations, even if the source contains them.
    """
    file_groups = _deduplicate_files(listings, copies)
    files = {file.stat_fingerprint: file for group in file_groups for file in group}
    tables = [file for file in files.values() if file.suffix in TABLE_SUFFIXES]

    explicit_lists = {table.stat_fingerprint: table for table in map(SourceFile.from_path, pair_list_paths)}
    implicit_lists = {table.stat_fingerprint: table for table in tables if table.stem.casefold() == "pairs"}
    pairs, remaining_groups, used_lists = _read_pair_lists(explicit_lists, implicit_lists, file_groups)
    pairs += _find_pairs_by_layout(remaining_groups, options)

    override_fingerprints = {SourceFile.from_path(path).stat_fingerprint for path in override_paths}
    skipped_fingerprints = explicit_lists.keys() | implicit_lists.keys() | override_fingerprints
    records_by_table = {}
    for table in tables:
        if table.stat_fingerprint not in skipped_fingerprints and (records := _read_source_annotations(table)):
            records_by_table[table] = records

    sources_by_fingerprint = _index_sources(listings, copies)
    used_files = [*used_lists, *records_by_table, *(file for pair in pairs for file in pair.source_files)]
    used_sources = {source for file in used_files for source in sources_by_fingerprint.get(file.stat_fingerprint, ())}
    _validate_sources_used(listings, used_sources)

    def add_source(pair: SourcePair) -> SourcePair:
        sources = sources_by_fingerprint.get(pair.lq.source_file.stat_fingerprint)
        return replace(pair, source=str(sources[0]) if sources else "")

    has_official_table = any(
        is_official_annotation_file(table.parts[-1], records) for table, records in records_by_table.items()
    )
    has_official_archive = any(listing.is_archive and is_official_archive(listing.files) for listing in listings)
    return DiscoveryResult(
        pairs=[add_source(pair) for pair in pairs],
        annotations=[record for records in records_by_table.values() for record in records],
        is_official=has_official_table or has_official_archive,
    )


def _deduplicate_files(listings: Iterable[SourceListing], copies: Mapping[str, str]) -> list[list[SourceFile]]:
    """Return the files of every listing, without those that an earlier listing has or that `copies` replaces."""
    skipped_fingerprints = set(copies)
    file_groups = []
    for listing in listings:
        group = [file for file in listing.files if file.stat_fingerprint not in skipped_fingerprints]
        skipped_fingerprints.update(file.stat_fingerprint for file in group)
        file_groups.append(group)
    return file_groups


def _index_sources(listings: Iterable[SourceListing], copies: Mapping[str, str]) -> dict[str, list[Path]]:
    """Map the stat fingerprint of every file to the sources that contain it or a member that it replaces."""
    sources_by_fingerprint = defaultdict(list)
    for listing in listings:
        for file in listing.files:
            fingerprint = copies.get(file.stat_fingerprint, file.stat_fingerprint)
            sources_by_fingerprint[fingerprint].append(listing.source)
    return sources_by_fingerprint


def _validate_sources_used(listings: Iterable[SourceListing], used_sources: Collection[Path]) -> None:
    for listing in listings:
        if listing.source not in used_sources:
            raise UdcsitError(
                f"{listing.source}: no pairs found. A source needs GT and input directories with matching file names, "
                "names such as 1_gt.png and 1_input.png, or a pairs.csv with the columns GT and input"
            )


def _read_pair_lists(
    explicit_lists: Mapping[str, SourceFile],
    implicit_lists: Mapping[str, SourceFile],
    file_groups: list[list[SourceFile]],
) -> tuple[list[SourcePair], list[list[SourceFile]], list[SourceFile]]:
    """Return the listed pairs, the files of every group that no pair list covers, and the pair lists that were read.

    An explicit list is one that the user passed; it covers every group from which it takes a file. An implicit list
    is a file such as pairs.csv in a source; it covers its own directory. Both are keyed by stat fingerprint.
    """
    all_files = [file for group in file_groups for file in group]
    pairs: list[SourcePair] = []
    covered_fingerprints: set[str] = set()
    used_lists = []

    def read_table(table: SourceFile) -> set[str]:
        """Add the pairs of `table`, and return the stat fingerprints of their files."""
        listed_pairs = read_pair_list(table, all_files)
        pairs.extend(listed_pairs)
        used_lists.append(table)
        return _collect_fingerprints(listed_pairs)

    for table in explicit_lists.values():
        listed_fingerprints = read_table(table)
        covered_fingerprints |= listed_fingerprints
        for group in file_groups:
            if any(file.stat_fingerprint in listed_fingerprints for file in group):
                covered_fingerprints.update(file.stat_fingerprint for file in group)

    for table in implicit_lists.values():
        if table.stat_fingerprint in explicit_lists or table.stat_fingerprint in covered_fingerprints:
            continue
        covered_fingerprints |= read_table(table)
        for group in file_groups:
            if table in group:
                local_fingerprints = {file.stat_fingerprint for file in group if is_in_table_directory(file, table)}
                covered_fingerprints |= local_fingerprints - implicit_lists.keys()

    remaining_groups = [
        [file for file in group if file.stat_fingerprint not in covered_fingerprints] for group in file_groups
    ]
    return pairs, remaining_groups, used_lists


def _find_pairs_by_layout(file_groups: Iterable[list[SourceFile]], options: ReadOptions) -> list[SourcePair]:
    """Read every group as an export or a known dataset if possible, and all other files as the plain layout."""
    pairs = []
    plain_groups = []
    for files in file_groups:
        if exported_pairs := find_exported_pairs(files):
            pairs += exported_pairs
            exported_fingerprints = _collect_fingerprints(exported_pairs)
            plain_groups.append([file for file in files if file.stat_fingerprint not in exported_fingerprints])
        elif known_pairs := _find_known_dataset_pairs(files, options):
            pairs += known_pairs
        else:
            plain_groups.append(files)
    return pairs + plain.find_pairs(plain_groups)


def _find_known_dataset_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    for layout in KNOWN_LAYOUTS:
        if pairs := layout(files, options):
            return pairs
    return []


def _collect_fingerprints(pairs: Iterable[SourcePair]) -> set[str]:
    return {file.stat_fingerprint for pair in pairs for file in pair.source_files}


def _read_source_annotations(table: SourceFile) -> list[AnnotationRecord]:
    """Return the records of a table in a source, or none if neither its name nor its header indicates labels."""
    if any(keyword in table.stem.casefold() for keyword in ("annotation", "label")):
        return read_annotations(table.path, table.name)
    try:
        return read_annotations(table.path, table.name, requires_label_column=True)
    except NoHeaderError:
        return []
