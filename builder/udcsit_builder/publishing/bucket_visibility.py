"""The check that keeps data which may not be re-hosted out of a bucket that anyone can read."""

from urllib.parse import urlsplit

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.remote import RemoteStore
from udcsit_datasets.io.revisions import REVISIONS_DIRECTORY_NAME, TAGS_FILENAME, StorageOptions
from udcsit_datasets.io.stores import open_store
from udcsit_datasets.io.urls import is_bucket_url

from . import bucket_files
from .release import Release

_MAX_ATTEMPTS = 4
"""Some clients report a denied request as an error that looks transient."""
_PROBE_PATH = f"{REVISIONS_DIRECTORY_NAME}/.probe"
_PROBE_CONTENT = b"udcsit publish reads this file without credentials, to test whether the bucket is public.\n"


def validate_bucket_visibility(release: Release, url: str, storage_options: StorageOptions) -> None:
    """Raise UdcsitError if `release` may not be public, and a file under `url` can be read without credentials.

    A publisher usually may not read the bucket's policy, so this writes a probe file and requests it. A dry run writes
    nothing, and so can only request the files of earlier publications.
    """
    restriction = release.describe_hosting_restriction("bucket")
    if restriction is None or not is_bucket_url(url):
        return
    if not release.dry_run:
        bucket_files.write_file(open_store(url, storage_options), _PROBE_PATH, _PROBE_CONTENT)
    anonymous_options = {"anon": True} if urlsplit(url).scheme.startswith("s3") else {"token": "anon"}
    anonymous_store = open_store(url, {**(storage_options or {}), **anonymous_options})
    paths = [_PROBE_PATH, f"{REVISIONS_DIRECTORY_NAME}/{TAGS_FILENAME}"]
    if any(_is_readable(anonymous_store, path) for path in paths):
        raise UdcsitError(f"{url}: the bucket can be read without credentials; {restriction}")


def _is_readable(store: RemoteStore, path: str) -> bool:
    try:
        store.read_file(path, _MAX_ATTEMPTS)
    except UdcsitError:
        return False
    return True
