"""`udcsit publish`: publication of a dataset as an immutable revision, on the Hub, in a bucket or in a directory."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.io.revisions import REPO_ID_PATTERN, TAG_PATTERN, StorageOptions, open_revision
from udcsit_datasets.io.urls import (
    is_http_url,
    is_url,
    redact_url,
    resolve_file_url,
    split_url_tag,
    validate_not_hub_url,
    validate_url,
)

from ..publishing.release import Publication, Release
from ..storage.integrity import find_corrupt_shards

_MAX_TAG_LENGTH = 64


def publish(
    dataset: str | Path,
    target: str | Path,
    *,
    tag: str,
    public: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    source_storage_options: StorageOptions = None,
) -> Publication:
    """Publish an immutable revision. It appears atomically, and repeating an interrupted call resumes it.

    Args:
        dataset: A dataset's directory or URL, or a published revision as `target@tag`.
        target: A Hub repo (`owner/name`); a writable fsspec URL, such as `s3://bucket/udcsit`; or a directory: a
            `Path`, or a string that starts with `/`, `.`, `~` or `file://`.
        tag: The revision's name. A tag never moves, and publishing the same content under it again changes nothing.
        public: Make a new Hub repo public. It is an error for any other target.
        dry_run: Only compute what would be sent.
        progress: Show progress on stderr.
        storage_options: The arguments of the fsspec file system of `target`, such as `endpoint_url` for S3.
        source_storage_options: Those of `dataset`. The default is `storage_options`, unless `target` is a URL with
            another scheme.

    Returns:
        What was published or, after a dry run, what would be.

    Raises:
        UdcsitError: If the dataset is corrupt, `tag` already has different content, the data may not be made public,
            or `target` rejects the revision or is unreachable.

    Example:
        >>> publish("udcsit", "./storage", tag="v1.0.0").status
        'published'
    """
    _validate_tag(tag)
    publish_release = _select_publisher(target, public, storage_options)
    if source_storage_options is None and not _has_different_scheme(target, dataset):
        source_storage_options = storage_options
    release = Release(open_revision(dataset, storage_options=source_storage_options), tag, dry_run, progress)
    if public:
        release.validate_public_hosting(str(target))
    # Remote shards are verified as they are fetched, and only those that the target lacks are fetched.
    if not release.revision.is_remote:
        _verify_local_shards(release)
    return publish_release(release)


def _select_publisher(
    target: str | Path, public: bool, storage_options: StorageOptions
) -> Callable[[Release], Publication]:
    """Validate `target`, and return the function that publishes a release there."""
    validate_not_hub_url(target)
    location = resolve_file_url(target)
    if is_url(location):
        from ..publishing.bucket import publish_to_bucket

        _validate_target_url(location)
        _validate_not_public(location, public)
        return partial(publish_to_bucket, url=str(location), storage_options=storage_options)
    if not isinstance(location, str) or location.startswith((".", "/", "~")):
        from ..publishing.filesystem import publish_to_directory

        _validate_not_public(location, public)
        directory = expand_path(location).resolve()
        if "@" in directory.name and not directory.exists():
            _raise_tag_in_target(location, directory.name.rpartition("@")[2])
        return partial(publish_to_directory, target=directory)
    from ..publishing.hub import publish_to_hub

    _validate_repo_id(location)
    return partial(publish_to_hub, repo=location, public=public)


def _has_different_scheme(target: str | Path, dataset: str | Path) -> bool:
    """Return whether `target` is a remote URL whose scheme is not that of `dataset`."""
    return is_url(resolve_file_url(target)) and urlsplit(str(target)).scheme != urlsplit(str(dataset)).scheme


def _validate_target_url(url: str | PathLike[str]) -> None:
    validate_url(url)
    if is_http_url(str(url)):
        raise UdcsitError(
            f"{redact_url(url)}: an HTTP URL is read-only; publish to the directory or bucket that it serves, "
            "as in s3://bucket/udcsit"
        )
    if tag := split_url_tag(str(url))[1]:
        _raise_tag_in_target(url, tag)


def _raise_tag_in_target(target: str | PathLike[str], tag: str) -> NoReturn:
    raise UdcsitError(f"{redact_url(target)}: the target must not end in @{tag}; name the tag only with --tag")


def _validate_not_public(target: str | PathLike[str], public: bool) -> None:
    if public:
        raise UdcsitError(
            f"{redact_url(target)}: --public applies only to a Hub repo. Omit it, and grant access with the bucket's "
            "policy or the directory's permissions"
        )


def _validate_tag(tag: str) -> None:
    if tag == "main":
        raise UdcsitError("--tag 'main' is not valid, since it means the newest revision; choose one such as v1.0.0")
    if not TAG_PATTERN.fullmatch(tag) or len(tag) > _MAX_TAG_LENGTH or ".." in tag:
        raise UdcsitError(
            f"--tag {tag!r} is not valid; use up to {_MAX_TAG_LENGTH} letters, digits, '.', '_' and '-', as in v1.0.0"
        )


def _validate_repo_id(target: str) -> None:
    """Raise UdcsitError unless `target` is a Hub repo id that cannot also mean an existing local path."""
    if not REPO_ID_PATTERN.fullmatch(target):
        raise UdcsitError(
            f"{target}: the target must be a Hub repo (owner/name), a URL, or a directory that starts with '/' or '.'"
        )
    if Path(target).exists():
        raise UdcsitError(
            f"{target}: the target is both a local directory and a Hub repo id. Write ./{target} for the directory, "
            "or run the command from another working directory for the Hub"
        )


def _verify_local_shards(release: Release) -> None:
    corrupt_shards = find_corrupt_shards(release.revision.directory, release.shards, release.progress)
    if corrupt_shards:
        raise UdcsitError("\n".join([*corrupt_shards.values(), "Run `udcsit verify` for the repair command"]))
