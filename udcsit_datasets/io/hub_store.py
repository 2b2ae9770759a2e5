"""Range requests for the files of one commit on the Hub.

Resolving a file counts against the Hub's rate limit, so a process resolves each once, and again if its signed URL
expires.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import huggingface_hub
import yarl
from huggingface_hub.utils import build_hf_headers

from .http_store import HttpStore
from .hub import call_with_retries

_EXPIRED_STATUS_CODES = (400, 401, 403, 410)

_download_urls: dict[str, str] = {}
"""The resolved URL of each file, by its URL on the Hub. Forked workers inherit them."""
_pending_resolutions: dict[tuple[int, str], asyncio.Task[None]] = {}
"""By PID and URL on the Hub, since a forked child cannot await the tasks of its parent."""


class HubStore(HttpStore):
    """The files of the dataset repo `repo` at `commit`."""

    def __init__(self, repo: str, commit: str) -> None:
        super().__init__(huggingface_hub.constants.ENDPOINT, {})
        self._repo = repo
        self._commit = commit
        self._supports_multipart = False  # Only `_request_range` resolves the URL of a file.

    def __reduce__(self) -> tuple[Any, ...]:
        return HubStore, (self._repo, self._commit)

    def describe_file(self, path: str = "") -> str:
        """Return the repo id, followed by `path`."""
        return f"{self._repo}/{path}".rstrip("/")

    async def _request_range(self, filesystem: Any, path: str, size: int, start: int, stop: int) -> bytes:
        async def request_from(url: str) -> bytes:
            is_on_hub = urlsplit(url)[:2] == urlsplit(self._url)[:2]
            headers = build_hf_headers() if is_on_hub else {}  # The token is never sent to another host.
            exact_url = yarl.URL(url, encoded=True)  # Normalizing the URL would invalidate its signature.
            return await self.request_url_range(filesystem, exact_url, headers, path, size, start, stop)

        url = await self._resolve_url(path)
        try:
            return await request_from(url)
        except aiohttp.ClientResponseError as error:
            if error.status not in _EXPIRED_STATUS_CODES:
                raise
        return await request_from(await self._resolve_url(path, expired_url=url))

    async def _resolve_url(self, path: str, expired_url: str | None = None) -> str:
        """Return the download URL of `path`. Ask the Hub only if none is known, or if it is `expired_url`."""
        hub_url = huggingface_hub.hf_hub_url(self._repo, path, repo_type="dataset", revision=self._commit)
        if _download_urls.get(hub_url) in (None, expired_url):
            key = os.getpid(), hub_url
            if key not in _pending_resolutions:
                resolution = asyncio.create_task(self._request_download_url(hub_url))
                # Retrieving the error keeps asyncio from logging it if every request has been cancelled.
                resolution.add_done_callback(lambda _: _pending_resolutions.pop(key).exception())
                _pending_resolutions[key] = resolution
            await asyncio.shield(_pending_resolutions[key])  # Other requests may wait for it too.
        return _download_urls[hub_url]

    async def _request_download_url(self, hub_url: str) -> None:
        """Resolve `hub_url`, and record the result in `_download_urls`."""
        # With the default Accept header, the Hub describes a Xet file instead of redirecting to it.
        request = partial(huggingface_hub.get_hf_file_metadata, hub_url, headers={"Accept": "*/*"})
        metadata = await _run_on_daemon_thread(partial(call_with_retries, self._repo, request))
        _download_urls[hub_url] = metadata.location


async def _run_on_daemon_thread[Result](function: Callable[[], Result]) -> Result:
    """Return the result of `function`. Unlike with `asyncio.to_thread`, the interpreter can exit before it returns."""
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return await asyncio.wrap_future(future)
