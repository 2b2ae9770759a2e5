"""Requests for the files under a URL, with retries after transient errors and messages without credentials.

Every request runs on fsspec's event loop, which has its own thread. Coroutines are started with `submit_coroutine`.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401
import errno
import io
import logging
import os
import re
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit, urlunsplit

import aiohttp
import fsspec
import fsspec.asyn
import tenacity
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.utils import tokenize

from ..errors import DatasetNotFoundError, UdcsitError
from .markup import collapse_whitespace
from .urls import redact_url

TIMEOUT_SECONDS = 30.0
"""The maximum inactivity of a request."""
MAX_ATTEMPTS = 10
BACKOFF = tenacity.wait_exponential_jitter(multiplier=0.25, max=60, jitter=0.25)
"""The waits between all attempts add up to two minutes."""

MAX_BULK_REQUESTS = 96
"""About twice as many requests of 60 kB as keep a link of 100 MB/s with a delay of 30 ms busy."""
MAX_URGENT_REQUESTS = 32
_MIN_BYTES_PER_SECOND = 20_000
"""A range request fails if it is slower, for clients that have no inactivity timeout."""
_MAX_RETRY_AFTER_SECONDS = 300
MAX_CACHED_URLS = 1024
_MIN_SECRET_LENGTH = 8
_STREAM_BUFFER_BYTES = 2**16
_TRANSIENT_STATUS_CODES = {408, 425, 429, *range(500, 600)} - {501, 505}
"""Proxies add their own 5xx codes, such as 522 for a timeout."""
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_EXTRAS_BY_SCHEME = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_FIRST_LOGGED_ATTEMPT = 3

_logger = logging.getLogger("udcsit")

type Span = tuple[int, int]
"""The start and the stop of a byte range."""


class TransientError(OSError):
    """A response that is not valid, but may be if the request is repeated."""


@dataclass
class _Client:
    """A file system, and the limits on its concurrent requests."""

    filesystem: Any
    bulk_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_BULK_REQUESTS))
    urgent_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_URGENT_REQUESTS))
    _reservation_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Two requests that had each acquired only some of their slots could deadlock."""

    @asynccontextmanager
    async def reserve_bulk_slots(self, count: int) -> AsyncIterator[None]:
        """Hold `count` bulk slots, for one request of that many ranges."""
        acquired_count = 0
        try:
            async with self._reservation_lock:
                while acquired_count < count:
                    await self.bulk_slots.acquire()
                    acquired_count += 1
            yield
        finally:
            for _ in range(acquired_count):
                self.bulk_slots.release()


_clients: dict[tuple[int, str], _Client] = {}
"""By PID and options. None is ever freed, since a forked child would close the connections of its parent."""


def submit_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start `coroutine` on fsspec's event loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, fsspec.asyn.get_loop())


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` on fsspec's event loop, and return its result. An interrupt cancels it."""
    future = submit_coroutine(coroutine)
    _awaited_futures.add(future)
    try:
        if _exit_event.is_set() and threading.current_thread() is not threading.main_thread():
            future.cancel()
        return future.result()
    finally:
        _awaited_futures.discard(future)
        future.cancel()


def _cancel_awaited_futures() -> None:
    """Unblock the threads that wait for a server, since the interpreter joins them before it exits."""
    _exit_event.set()
    for future in _awaited_futures.copy():
        future.cancel()


_awaited_futures: set[Future[Any]] = set()
_exit_event = threading.Event()
os.register_at_fork(after_in_child=_awaited_futures.clear)
# Unlike `atexit`, this private hook runs before threads are joined. Hooks run in reverse order, so this one precedes
# that of `concurrent.futures.thread`.
threading._register_atexit(_cancel_awaited_futures)  # type: ignore[attr-defined]


class RemoteStore:
    """The files under one URL. In every method, `path` is relative to that URL.

    A request that fails permanently raises DatasetNotFoundError for a missing file, FileExistsError for an exclusive
    write, and otherwise UdcsitError.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url = url
        self._storage_options = dict(storage_options)
        self._client_token = tokenize(type(self).__name__, urlsplit(url)[:2], self._storage_options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe_file()!r})"

    def join_path(self, path: str) -> "RemoteStore":
        """Return the store of the subdirectory `path`."""
        return type(self)(self._build_url(path), self._storage_options)

    def describe_file(self, path: str = "") -> str:
        """Return the URL of `path` without credentials."""
        return redact_url(self._build_url(path)).rstrip("/")

    def get_client(self) -> _Client:
        """Return this process's client for the store's host and options."""
        key = os.getpid(), self._client_token
        if key not in _clients:
            _clients.setdefault(key, _Client(self._create_filesystem()))
        return _clients[key]

    def get_filesystem_path(self, path: str) -> str:
        """Return the argument that names `path` in a call of the fsspec file system."""
        return self._build_url(path)

    def call_filesystem[Result](
        self, path: str, request: Callable[[Any, str], Awaitable[Result]], max_attempts: int | None = None
    ) -> Result:
        """Return the result of `request(filesystem, filesystem_path)`, and repeat it after a transient error."""
        filesystem = self.get_client().filesystem
        filesystem_path = self.get_filesystem_path(path)
        return run_coroutine(self._retry_request(path, lambda: request(filesystem, filesystem_path), max_attempts))

    def read_file(self, path: str, max_attempts: int | None = None) -> bytes:
        """Return the content of a small file."""
        return self.call_filesystem(path, lambda filesystem, source: filesystem._cat_file(source), max_attempts)

    def download_file(self, path: str, destination: Path) -> None:
        """Copy a file to the local path `destination`."""
        self.call_filesystem(path, lambda filesystem, source: filesystem._get_file(source, str(destination)))

    def open_file(self, path: str, size: int) -> io.BufferedReader:
        """Open a file of `size` bytes for sequential reading."""
        return io.BufferedReader(_RangeReader(self, path, size), _STREAM_BUFFER_BYTES)

    async def fetch_range(self, path: str, size: int, start: int, stop: int, is_urgent: bool = False) -> bytes:
        """Return the bytes from `start` to `stop` of a file of `size` bytes.

        An urgent request, which others depend on, does not wait behind the rest.
        """
        if start == stop:
            return b""
        client = self.get_client()

        async def fetch_once() -> bytes:
            async with client.urgent_slots if is_urgent else client.bulk_slots:
                content = await self._request_range(client.filesystem, path, size, start, stop)
            if len(content) != stop - start:
                raise TransientError(f"the server sent {len(content):,} bytes for a range of {stop - start:,}")
            return content

        return await self._retry_request(path, fetch_once)

    async def fetch_ranges(self, path: str, size: int, spans: Sequence[Span]) -> Sequence[bytes | memoryview]:
        """Return the bytes of each of `spans` of a file of `size` bytes."""
        return await asyncio.gather(*(self.fetch_range(path, size, start, stop) for start, stop in spans))

    def _build_url(self, path: str) -> str:
        """Append `path` to the store's URL. The query, which may be a signature, is kept."""
        return _join_url(self._url, path)

    def _get_default_options(self) -> dict[str, Any]:
        return {}

    def _create_filesystem(self) -> Any:
        scheme = urlsplit(self._url).scheme
        options = dict(self._storage_options)
        for name, default in self._get_default_options().items():
            value = options.get(name, fsspec.config.conf.get(scheme, {}).get(name, default))
            options[name] = default | value if isinstance(default, dict) else value
        try:
            filesystem, _ = fsspec.url_to_fs(self._url, skip_instance_cache=True, **options)
        except ImportError as error:
            fix = f"install udcsit-datasets[{_EXTRAS_BY_SCHEME[scheme]}]" if scheme in _EXTRAS_BY_SCHEME else error
            raise UdcsitError(f"{self.describe_file()}: no client for {scheme}:// is installed; {fix}") from None
        except Exception as error:
            raise UdcsitError(f"{self.describe_file()}: {self._describe_error(error)}") from None
        return filesystem if filesystem.async_impl else AsyncFileSystemWrapper(filesystem)

    async def _request_range(self, filesystem: Any, path: str, size: int, start: int, stop: int) -> bytes:
        async with asyncio.timeout(TIMEOUT_SECONDS + (stop - start) / _MIN_BYTES_PER_SECOND):
            return await filesystem._cat_file(self.get_filesystem_path(path), start=start, end=stop)

    async def _retry_request[Result](
        self, path: str, request: Callable[[], Awaitable[Result]], max_attempts: int | None = None
    ) -> Result:
        """Await `request()` until it succeeds or fails permanently, and translate its last error."""
        # The first attempt bypasses tenacity, which costs a fifth as much as a range request.
        try:
            return await request()
        except Exception as error:
            unhandled_errors = [error]

        def log_retry(state: tenacity.RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            if error and state.attempt_number >= _FIRST_LOGGED_ATTEMPT:
                cause = self._describe_error(error)
                _logger.warning("%s: %s; trying again in %.0f s", self.describe_file(path), cause, state.upcoming_sleep)

        async def run_attempt() -> Result:
            if unhandled_errors:
                raise unhandled_errors.pop()
            return await request()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(max_attempts or MAX_ATTEMPTS),
            wait=_compute_retry_delay,
            before_sleep=log_retry,
            reraise=True,
        )
        try:
            return await retrying(run_attempt)
        except UdcsitError:
            raise
        except Exception as error:
            translated_error = self._translate_error(path, error)
        raise translated_error  # Outside the handler, it has no context, which could contain a signed URL.

    def _translate_error(self, path: str, error: Exception) -> Exception:
        location = self.describe_file(path)
        status_code = _get_status_code(error)
        if isinstance(error, FileNotFoundError) or status_code == 404:
            return DatasetNotFoundError(f"{location}: no such file")
        if isinstance(error, FileExistsError):
            return FileExistsError(location)
        cause = self._describe_error(error)
        if isinstance(error, PermissionError) or status_code in (401, 403) or "Credentials" in type(error).__name__:
            return AccessDeniedError(
                f"{location}: access was denied: {cause}. Check that your credentials or the URL's signature are valid "
                "and have not expired"
            )
        fix = ". Check the URL and the connection, and try again" if _is_transient(error) else ""
        return UdcsitError(f"{location}: {cause}{fix}")

    def _describe_error(self, error: BaseException) -> str:
        """Describe `error` in one clause, without any credentials."""
        if status_code := _get_status_code(error):
            return f"the server answered {status_code}"
        if isinstance(error, TimeoutError):
            return "the request timed out"
        if isinstance(error, aiohttp.ClientPayloadError):
            return "the response was truncated"
        text = re.sub(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", lambda match: redact_url(match[0]), str(error))
        parts = urlsplit(self._url)
        secrets = _iterate_strings([parts.password, dict(parse_qsl(parts.query)), self._storage_options])
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LENGTH and "://" not in secret:
                text = text.replace(secret, "…")
        return collapse_whitespace(text).rstrip(".") or type(error).__name__


class AccessDeniedError(UdcsitError):
    """The server rejected the credentials. An S3 bucket also does so for a missing file if it cannot be listed."""


class _RangeReader(io.RawIOBase):
    """A remote file that is read sequentially, with one request for each read."""

    def __init__(self, store: RemoteStore, path: str, size: int) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        content = run_coroutine(self._store.fetch_range(self._path, self._size, self._position, stop))
        buffer[: len(content)] = content
        self._position = stop
        return len(content)


@lru_cache(MAX_CACHED_URLS)
def _join_url(url: str, path: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{path}"))


def _get_status_code(error: BaseException) -> int | None:
    return error.status if isinstance(error, aiohttp.ClientResponseError) else None


def _is_transient(error: BaseException) -> bool:
    """Return whether repeating the request may succeed."""
    if status_code := _get_status_code(error):
        return status_code in _TRANSIENT_STATUS_CODES
    permanent_types = (FileNotFoundError, FileExistsError, PermissionError, ValueError, TypeError, NotImplementedError)
    if isinstance(error, permanent_types) or "Credentials" in type(error).__name__:
        return False
    return isinstance(error, Exception) and getattr(error, "errno", None) not in _PERMANENT_ERRNOS


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    """Return the backoff, or the server's Retry-After if that is longer."""
    delay = BACKOFF(state)
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, aiohttp.ClientResponseError) and error.headers:
        return max(delay, min(_parse_retry_after(error.headers.get("Retry-After", "")), _MAX_RETRY_AFTER_SECONDS))
    return delay


def _parse_retry_after(header: str) -> float:
    """Convert a Retry-After header, which is a number of seconds or a date, to seconds. Return 0 if it is neither."""
    with suppress(ValueError):
        return int(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield every string in nested dicts and sequences, except the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _iterate_strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_strings(item)
