"""Selection of the `RemoteStore` class for a URL."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from .http_store import HttpStore
from .remote import RemoteStore
from .s3_store import S3Store

_STORE_CLASSES_BY_SCHEME = {"http": HttpStore, "https": HttpStore, "s3": S3Store, "s3a": S3Store}


def open_store(url: str, storage_options: Mapping[str, Any] | None = None) -> RemoteStore:
    """Return the store at `url`. `storage_options` are the arguments of its fsspec file system."""
    store_class = _STORE_CLASSES_BY_SCHEME.get(urlsplit(url).scheme, RemoteStore)
    store = store_class(url, storage_options or {})
    store.get_client()  # Report an unknown scheme or a missing package now.
    return store
