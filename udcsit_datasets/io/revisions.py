"""Resolution of the arguments that select data: a path or repo with a tag to a revision, and `split` to its rows.

A revision is in a built directory or on lab storage, either of which may have a URL, or on the Hub.
"""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DatasetNotFoundError, UdcsitError, validate_type
from ..format.manifest import DATASET_DICT_FILENAME, MANIFEST_FILENAME, PREVIEW_CONFIG, Manifest, Shard
from .downloads import download_shard, get_shard_cache_directory
from .files import expand_path
from .shards import SharedFileLock
from .urls import (
    NAME_PATTERN,
    is_url,
    redact_url,
    resolve_file_url,
    split_url_tag,
    validate_not_hub_url,
    validate_not_url,
    validate_url,
)

if TYPE_CHECKING:
    from .remote import RemoteStore

type StorageOptions = Mapping[str, Any] | None

REVISIONS_DIRECTORY_NAME = "revisions"
"""The directory of lab storage that has one subdirectory for each tag, with a complete dataset in it."""
TAGS_FILENAME = ".tags"
"""The file in that directory that lists the tags, newest first."""

REPO_ID_PATTERN = re.compile(f"{NAME_PATTERN}/{NAME_PATTERN}")
TAG_PATTERN = re.compile(NAME_PATTERN)
_SLICE_BOUND_PATTERN = r"(-?[0-9]+%?)?"
_SPLIT_SLICE_PATTERN = rf"([^\[\]]*)(?:\[{_SLICE_BOUND_PATTERN}:{_SLICE_BOUND_PATTERN}\])?"
_MAX_CONCURRENT_DOWNLOADS = 8
_MAX_FIRST_REQUEST_ATTEMPTS = 4
"""A mistyped host is reported after two seconds."""


@dataclass(frozen=True)
class Revision:
    """One revision of a dataset, and the location of its files."""

    directory: Path
    """The dataset's directory. For the Hub, it is the snapshot directory, which is named after the commit.

    For a URL, it is the cache's directory of downloaded shards, which all revisions have in common.
    """
    manifest: Manifest
    repo: str | None = None
    """The Hub repo id, or None for a dataset that is local or has a URL."""
    cache_dir: Path | None = None
    """A directory that replaces the default caches."""
    file_locks: SharedFileLock | None = field(default=None, compare=False)
    """Set by `open_revision`."""
    store: "RemoteStore | None" = field(default=None, compare=False)
    """The files of a revision that has a URL."""

    @property
    def is_remote(self) -> bool:
        """Whether the revision is on the Hub or at a URL."""
        return self.repo is not None or self.store is not None

    def describe_shard(self, shard: Shard) -> str:
        """Return the local path or the URL of `shard`, without credentials."""
        if self.store:
            return self.store.describe_file(shard.path)
        if self.repo:
            return f"hf://datasets/{self.repo}@{self.directory.name}/{shard.path}"
        return str(self.directory / shard.path)

    def open_store(self) -> "RemoteStore":
        """Return the store that serves byte ranges of a remote revision's files."""
        if self.store:
            return self.store
        from .hub_store import HubStore

        assert self.repo is not None
        return HubStore(self.repo, self.directory.name)

    def fetch_shards(self, shards: Iterable[Shard]) -> Path:
        """Download and verify `shards` if the revision is remote, and return the directory that has them."""
        if self.store:
            fetch = partial(download_shard, self.store, self.directory)
        elif self.repo:
            from .hub import fetch_shard

            fetch = partial(fetch_shard, self.repo, self.directory.name, cache_dir=self.cache_dir)
        else:
            return self.directory
        with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as executor:
            list(executor.map(fetch, shards))
        return self.directory


def open_revision(
    dataset: str | PathLike[str],
    revision: str | None = None,
    cache_dir: Path | None = None,
    storage_options: StorageOptions = None,
) -> Revision:
    """Locate a revision, and keep concurrent builds from deleting its files while the result is referenced."""
    located = locate_revision(dataset, revision, cache_dir, storage_options)
    while not located.is_remote:
        file_locks = SharedFileLock(located.directory / shard.path for shard in located.manifest.iterate_shards())
        if file_locks.is_complete:
            return replace(located, file_locks=file_locks)
        # Files are missing either because the dataset is corrupt or because a build has just replaced the manifest.
        current = locate_revision(dataset, revision, cache_dir)
        if current == located:
            return replace(located, file_locks=file_locks)
        located = current
    return located


def locate_revision(
    dataset: str | PathLike[str],
    revision: str | None = None,
    cache_dir: Path | None = None,
    storage_options: StorageOptions = None,
) -> Revision:
    """Return exactly the revision that `revision` or the `@tag` of `dataset` names, or the newest if neither does."""
    validate_type("dataset", dataset, str | PathLike, "a directory, a URL or a repo")
    validate_not_hub_url(dataset)
    dataset = resolve_file_url(dataset)
    if is_url(dataset):
        return _locate_url_revision(dataset, revision, cache_dir, storage_options)
    location, revision = _parse_tag_suffix(dataset, revision)
    directory = expand_path(location).resolve()
    if not directory.exists() and isinstance(location, str) and REPO_ID_PATTERN.fullmatch(location):
        return locate_hub_revision(location, revision, cache_dir)
    if _is_lab_storage(directory):
        tags = _read_tags(directory)
        tag = next(iter(tags), "") if revision is None else revision
        if tag not in tags:
            raise DatasetNotFoundError(f"{location}: no revision {tag!r}; it has {', '.join(tags) or 'none'}")
        tag_directory = directory / REVISIONS_DIRECTORY_NAME / tag
        return Revision(tag_directory, Manifest.from_directory(tag_directory), cache_dir=cache_dir)
    manifest = Manifest.from_directory(directory)
    _validate_untagged_revision(location, manifest, revision)
    return Revision(directory, manifest, cache_dir=cache_dir)


def _validate_untagged_revision(location: str | Path, manifest: Manifest, revision: str | None) -> None:
    if revision not in (None, manifest.revision):
        raise DatasetNotFoundError(
            f"{location}: no revision {revision!r}. A built directory has no tags, and this one has revision "
            f"{manifest.revision}; use `udcsit publish` to create a tag"
        )


def _locate_url_revision(
    url: str | PathLike[str], revision: str | None, cache_dir: Path | None, storage_options: StorageOptions
) -> Revision:
    """Download the manifest of a revision whose lab storage or built directory is at `url`."""
    from .stores import open_store

    validate_url(url)
    untagged_url, tag = split_url_tag(fspath(url))
    if tag:
        _validate_one_tag(redact_url(url), tag, revision)
        revision = tag
    store = open_store(untagged_url, storage_options)
    tags = read_remote_tags(store)
    if tags is None and (untagged_revision := locate_store_revision(store, cache_dir)):
        _validate_untagged_revision(store.describe_file(), untagged_revision.manifest, revision)
        return untagged_revision
    # A tag exists once its manifest does, even if its publisher was interrupted before it wrote the tag list.
    candidate_tags = (tags or []) if revision is None else filter(TAG_PATTERN.fullmatch, [revision])
    for candidate_tag in candidate_tags:
        tag_store = store.join_path(f"{REVISIONS_DIRECTORY_NAME}/{candidate_tag}")
        if tagged_revision := locate_store_revision(tag_store, cache_dir):
            return tagged_revision
    raise DatasetNotFoundError(f"{store.describe_file()}: {_describe_missing_revision(tags, revision)}")


def _describe_missing_revision(tags: list[str] | None, revision: str | None) -> str:
    """Explain why a URL whose tag list is `tags`, or None if it has none, does not have `revision`."""
    if tags is None:
        return f"no dataset here (no {MANIFEST_FILENAME}, and no published revision)"
    if revision is None:
        return "no revision has been published here"
    other_tags = [tag for tag in tags if tag != revision]
    return f"no revision {revision!r}; it has {', '.join(other_tags) or 'none'}"


def locate_store_revision(store: "RemoteStore", cache_dir: Path | None = None) -> Revision | None:
    """Return the revision in the dataset directory `store`, or None if it has no manifest."""
    manifest = read_remote_manifest(store)
    if manifest is None:
        return None
    return Revision(get_shard_cache_directory(cache_dir), manifest, cache_dir=cache_dir, store=store)


def read_remote_tags(store: "RemoteStore") -> list[str] | None:
    """Return the tags that remote lab storage lists, newest first, or None if `store` is not lab storage."""
    from .remote import AccessDeniedError

    try:
        content = store.read_file(f"{REVISIONS_DIRECTORY_NAME}/{TAGS_FILENAME}", _MAX_FIRST_REQUEST_ATTEMPTS)
    except (DatasetNotFoundError, AccessDeniedError):  # If access is really denied, reading the manifest reports it.
        return None
    tags = content.decode(errors="replace").split()
    return list(dict.fromkeys(tags)) if all(map(TAG_PATTERN.fullmatch, tags)) else None


def read_remote_manifest(store: "RemoteStore") -> Manifest | None:
    """Return the manifest of the dataset directory `store`, or None if it has none."""
    content = read_optional_file(store, MANIFEST_FILENAME)
    return None if content is None else Manifest.from_json(content, store.describe_file(MANIFEST_FILENAME))


def read_optional_file(store: "RemoteStore", path: str) -> bytes | None:
    """Return the content of a small file, or None if it does not exist."""
    try:
        return store.read_file(path)
    except DatasetNotFoundError:
        return None


def locate_hub_revision(
    repo: str, revision: str | None, cache_dir: Path | None = None, retry_on_connection_error: bool = False
) -> Revision:
    """Download the manifest of a revision on the Hub. By default, a connection error is not retried."""
    from .hub import fetch_manifest

    directory = fetch_manifest(repo, revision, cache_dir, retry_on_connection_error).parent
    return Revision(directory, Manifest.from_directory(directory), repo, cache_dir)


def _parse_tag_suffix(dataset: str | PathLike[str], revision: str | None) -> tuple[str | Path, str | None]:
    """Return the location and the revision. An `@tag` suffix is split off unless a path with that suffix exists."""
    location, separator, tag = fspath(dataset).rpartition("@")
    if separator and not expand_path(dataset).exists():
        _validate_one_tag(fspath(dataset), tag, revision)
        return location, tag
    if isinstance(dataset, str):  # Only a string can be a repo id.
        return dataset, revision
    return Path(dataset), revision


def _validate_one_tag(location: str, tag: str, revision: str | None) -> None:
    if revision not in (None, tag):
        raise UdcsitError(f"{location} names the tag {tag!r}, but revision={revision!r}; pass only one")


def _is_lab_storage(directory: Path) -> bool:
    return (directory / REVISIONS_DIRECTORY_NAME / TAGS_FILENAME).is_file()


def _read_tags(storage_directory: Path) -> list[str]:
    """Return the distinct tags whose directories exist, newest first."""
    revisions_directory = storage_directory / REVISIONS_DIRECTORY_NAME
    listed_tags = (revisions_directory / TAGS_FILENAME).read_text().split()
    return [tag for tag in dict.fromkeys(listed_tags) if (revisions_directory / tag).is_dir()]


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a dataset's directory or lab storage, or has the form `location@tag`."""
    validate_not_url(path)
    if not path.exists():
        return "@" in path.name
    if _is_lab_storage(path):
        return True
    return (path / MANIFEST_FILENAME).is_file() and any(
        (path / name).exists() for name in (PREVIEW_CONFIG, DATASET_DICT_FILENAME)
    )


def find_published_directory(path: Path) -> Path | None:
    """Return the published directory, on lab storage or in the Hub's cache, that `path` is, is in, or would become."""
    resolved_path = path.resolve()
    for directory in (resolved_path, *resolved_path.parents):
        parent = directory.parent
        is_hub_snapshot = parent.name == "snapshots" and (parent.parent / "blobs").is_dir()
        if is_hub_snapshot or (parent / TAGS_FILENAME).is_file() or (directory / TAGS_FILENAME).is_file():
            return directory
    return None


def validate_unpublished_path(path: Path) -> None:
    """Raise UdcsitError if writing to `path` would modify a published revision."""
    if directory := find_published_directory(path):
        raise UdcsitError(f"{path}: {directory} is published, and published revisions never change; choose another -o")


def parse_split_expression(manifest: Manifest, split: str) -> list[tuple[str, range]]:
    """Parse an expression such as "train[:10%]+validation" into split names and row ranges."""
    parts = []
    expression = "".join(split.split())
    for term in expression.split("+"):
        match = re.fullmatch(_SPLIT_SLICE_PATTERN, term)
        if not match:
            raise UdcsitError(f'split={split!r} is not valid; write it as "train", "train[:10%]" or "train+validation"')
        name, start_text, stop_text = match.groups()
        row_count = manifest.get_split(name).row_count
        start = _parse_slice_bound(start_text, row_count)
        stop = _parse_slice_bound(stop_text, row_count)
        parts.append((name, range(row_count)[start:stop]))
    if len({manifest.splits[name].has_gt for name, _ in parts}) > 1:
        raise UdcsitError(
            f"split={split!r} joins pairs that have a GT with inputs that have none; load them separately"
        )
    return parts


def _parse_slice_bound(text: str | None, row_count: int) -> int | None:
    """Convert a row index or a percentage to a row index. Percentages are rounded as in `datasets`."""
    if text is None:
        return None
    if text.endswith("%"):
        return round(int(text[:-1]) * row_count / 100)
    return int(text)
