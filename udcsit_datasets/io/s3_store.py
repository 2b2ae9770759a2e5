"""Requests for the files in an S3 bucket.

The S3 client spends five times as much CPU time on a request as an HTTP client does, which would limit a loader to
about 25 MB/s. Byte ranges are therefore requested from a URL that the S3 client signs once for each file.
"""

import time
from collections.abc import Mapping
from typing import Any

import aiohttp
import yarl

from ..errors import UdcsitError
from .http_store import HttpStore
from .remote import MAX_BULK_REQUESTS, MAX_URGENT_REQUESTS, RemoteStore

_SIGNATURE_LIFETIME_SECONDS = 3600
_SIGNATURE_RENEWAL_SECONDS = 300
"""A signature also expires with the temporary credentials that made it, which the client renews 15 minutes early."""
_SUSPENSION_SECONDS = 60


class S3Store(RemoteStore):
    """The files under an `s3://` URL.

    If a signed URL fails, as where a bucket's policy forbids them or only the S3 client trusts the certificate, the S3
    client sends all requests for `_SUSPENSION_SECONDS`. It also reports any error.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        super().__init__(url, storage_options)
        self._signed_urls: dict[str, tuple[HttpStore, yarl.URL, float]] = {}
        """For each path: the store of its host, its signed URL, and the time at which it was signed."""
        self._suspended_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Store, (self._url, self._storage_options)

    def _get_default_options(self) -> dict[str, Any]:
        # In some regions, the client would sign URLs with version 2, which new buckets reject.
        config = {"signature_version": "s3v4", "max_pool_connections": MAX_BULK_REQUESTS + MAX_URGENT_REQUESTS}
        return {"config_kwargs": config}

    async def _request_range(self, filesystem: Any, path: str, size: int, start: int, stop: int) -> bytes:
        # A request for a signed URL would bypass a proxy that is set only for the S3 client.
        if time.monotonic() >= self._suspended_until and not filesystem.config_kwargs.get("proxies"):
            host, url = await self._sign_url(filesystem, path)
            try:
                return await host.request_url_range(host.get_client().filesystem, url, {}, path, size, start, stop)
            except (aiohttp.ClientError, OSError, UdcsitError):
                self._signed_urls.clear()
                self._suspended_until = time.monotonic() + _SUSPENSION_SECONDS
        return await super()._request_range(filesystem, path, size, start, stop)

    async def _sign_url(self, filesystem: Any, path: str) -> tuple[HttpStore, yarl.URL]:
        """Return the HTTP store of the bucket's host, and a signed URL of `path` that is not about to expire."""
        now = time.monotonic()
        entry = self._signed_urls.get(path)
        if entry is None or now - entry[2] > _SIGNATURE_RENEWAL_SECONDS:
            filesystem_path = self.get_filesystem_path(path)
            signed_url = await filesystem._url(filesystem_path, _SIGNATURE_LIFETIME_SECONDS, **filesystem.req_kw)
            url = yarl.URL(signed_url, encoded=True)
            entry = HttpStore(str(url.origin()), {}), url, now
            self._signed_urls[path] = entry
        return entry[:2]
