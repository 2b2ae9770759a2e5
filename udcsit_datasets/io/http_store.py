"""Requests for the files under an HTTP or HTTPS URL, with validation of every byte range."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import fsspec
import yarl

from ..errors import UdcsitError
from . import remote
from .multipart import can_request_together, compute_max_body_bytes, split_multipart_body
from .remote import MAX_CACHED_URLS, RemoteStore, Span, TransientError

_QUERY_DELIMITERS = "%!$&'()*+,/:;=?@"


class HttpStore(RemoteStore):
    """The files under an HTTP or HTTPS URL.

    It sends its own requests on fsspec's session, since fsspec's methods log each URL with its credentials.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        if not _is_valid_http_url(url):
            # The URL is omitted, since its password cannot be located.
            raise UdcsitError(
                "the URL has no valid host and port. If it has a password, percent-encode each /, ? and #"
            )
        super().__init__(url, storage_options)
        self._supports_multipart: bool | None = None
        """Whether the server answers a request for several ranges with those ranges. None until one has been sent."""

    def read_file(self, path: str, max_attempts: int | None = None) -> bytes:
        """Return the content of a small file."""

        async def read_body(filesystem: Any, url: str) -> bytes:
            async with await _send_request(filesystem, _encode_url(url), {}) as response:
                response.raise_for_status()
                return await response.read()

        return self.call_filesystem(path, read_body, max_attempts)

    def download_file(self, path: str, destination: Path) -> None:
        """Copy a file to the local path `destination`."""

        async def write_body(filesystem: Any, url: str) -> None:
            async with await _send_request(filesystem, _encode_url(url), {}) as response:
                response.raise_for_status()
                with destination.open("wb") as file:
                    async for chunk in response.content.iter_any():
                        file.write(chunk)

        self.call_filesystem(path, write_body)

    async def fetch_ranges(self, path: str, size: int, spans: Sequence[Span]) -> Sequence[bytes | memoryview]:
        """Return the bytes of each of `spans`, in one request if the server supports that.

        After any response that is not exactly those ranges, each range has its own request, which names any error.
        """
        if self._supports_multipart is False or not can_request_together(spans):
            return await super().fetch_ranges(path, size, spans)
        request = partial(self._request_multipart, path, size, spans)
        contents = None
        if self._supports_multipart:
            contents = await self._retry_request(path, request)
        else:
            # Only one request probes the server, since S3 responds with the entire file and others with an error.
            self._supports_multipart = False
            with suppress(Exception):
                contents = await request()
                self._supports_multipart = True
        if contents is None:
            self._supports_multipart = False
            return await super().fetch_ranges(path, size, spans)
        return contents

    async def _request_multipart(self, path: str, size: int, spans: Sequence[Span]) -> list[memoryview] | None:
        """Request several ranges at once. Return None unless the response consists of exactly those."""
        client = self.get_client()
        url = _encode_url(self._build_url(path))
        async with (
            client.reserve_bulk_slots(len(spans)),
            await _send_request(client.filesystem, url, _build_range_headers(spans)) as response,
        ):
            if response.status != 416:
                response.raise_for_status()
            if response.status != 206 or not 0 < (response.content_length or 0) <= compute_max_body_bytes(spans):
                return None
            return split_multipart_body(await response.read(), response.headers.get("Content-Type", ""), size, spans)

    def _get_default_options(self) -> dict[str, Any]:
        has_options = bool(self._storage_options or fsspec.config.conf.get(urlsplit(self._url).scheme))
        create_session = _create_session if has_options else _create_untraced_session
        return {"get_client": create_session, "client_kwargs": {}, "encoded": False, "retries": 0}

    async def _request_range(self, filesystem: Any, path: str, size: int, start: int, stop: int) -> bytes:
        url = _encode_url(self._build_url(path))
        return await self.request_url_range(filesystem, url, {}, path, size, start, stop)

    async def request_url_range(
        self, filesystem: Any, url: yarl.URL, headers: Mapping[str, str], path: str, size: int, start: int, stop: int
    ) -> bytes:
        """Request a range, and validate the response's headers. fsspec would first read a body of any size."""
        range_headers = _build_range_headers([(start, stop)])
        async with await _send_request(filesystem, url, {**headers, **range_headers}) as response:
            if response.status != 416:
                response.raise_for_status()
            if response.status == 200 and start == 0 and stop == size == response.content_length:
                return await response.read()
            if response.status == 200:
                raise UdcsitError(
                    f"{self.describe_file(path)}: the server ignores the Range header, so it cannot send parts of "
                    "a file. Use a server that supports it, or pass streaming=False to download the files"
                )
            sent_range, _, sent_size = response.headers.get("Content-Range", "").partition("/")
            if response.status == 416 or (sent_size.isdigit() and int(sent_size) != size):
                raise UdcsitError(
                    f"{self.describe_file(path)}: corrupt shard: it has {sent_size or 'too few'} bytes, and should "
                    f"have {size}. Run `udcsit verify` for repair instructions"
                )
            if sent_range != f"bytes {start}-{stop - 1}":
                raise TransientError(f"the server sent the range {sent_range!r} instead of {start}-{stop - 1}")
            return await response.read()


def _build_range_headers(spans: Sequence[Span]) -> dict[str, str]:
    ranges = ",".join([f"{start}-{stop - 1}" for start, stop in spans])
    return {"Range": f"bytes={ranges}", "Accept-Encoding": "identity"}


def _is_valid_http_url(url: str) -> bool:
    try:
        return bool(yarl.URL(url).host)
    except ValueError:
        return False


@lru_cache(MAX_CACHED_URLS)
def _encode_url(url: str) -> yarl.URL:
    """Percent-encode `url`. The existing escapes of its query are kept, since they may be part of a signature."""
    base_url, separator, query = url.partition("#")[0].partition("?")
    return yarl.URL(f"{yarl.URL(base_url)}{separator}{quote(query, _QUERY_DELIMITERS)}", encoded=True)


async def _send_request(filesystem: Any, url: yarl.URL, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
    """Send a GET request with the options of an HTTP file system, and with additional `headers`."""
    options = dict(filesystem.kwargs)
    if "auth" in filesystem.client_kwargs and url.user is None:
        options.setdefault("auth", filesystem.client_kwargs["auth"])
    options["headers"] = {**options.get("headers", {}), **headers}
    session = await filesystem.set_session()
    return await session.get(url, **options)


async def _create_session(**options: Any) -> aiohttp.ClientSession:
    """Create a session with an inactivity timeout and no connection limit, which uses the environment's proxies."""
    options.setdefault(
        "timeout", aiohttp.ClientTimeout(sock_connect=remote.TIMEOUT_SECONDS, sock_read=remote.TIMEOUT_SECONDS)
    )
    options.setdefault("trust_env", any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ))
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**options)


async def _create_untraced_session(trace_configs: object = None, **options: Any) -> aiohttp.ClientSession:
    """Create a session without fsspec's trace hook, which costs a fifth of each request's CPU time.

    The hook removes custom headers from a redirect to another origin. aiohttp itself removes Authorization.
    """
    return await _create_session(**options)
