"""Timeouts for this package's Hub requests, which leave every other request of the process unchanged.

`huggingface_hub` sends all requests through one shared client, which has no timeout by default, and most of its
functions take no timeout argument. Its client factory can be replaced but not read, so it could not be restored.
This module therefore adds event hooks to the shared client for the duration of a call.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import httpx2
import huggingface_hub

_TIMEOUT_PHASES = ("connect", "read", "write", "pool")
_CLIENT_POLL_SECONDS = 0.05
"""Much less than the second that `huggingface_hub` waits between closing its client and retrying with a new one."""
_LFS_BATCH_PATH = "/info/lfs/objects/batch"

_active_hooks: ContextVar["_TimeoutHooks | None"] = ContextVar("udcsit_timeout_hooks", default=None)
_event_hooks_lock = threading.Lock()


@contextmanager
def limit_request_timeouts(timeout: float) -> Iterator[None]:
    """Limit the timeouts of the Hub requests that the enclosed code sends to `timeout` seconds of inactivity."""
    hooks = _TimeoutHooks(timeout)
    hooks.attach_to_current_client()
    stop_event = threading.Event()
    monitor = threading.Thread(target=hooks.monitor_client, args=(stop_event,), daemon=True)
    monitor.start()
    token = _active_hooks.set(hooks)
    try:
        yield
    finally:
        _active_hooks.reset(token)
        stop_event.set()
        monitor.join()
        hooks.detach_from_clients()


class _TimeoutHooks:
    """The event hooks of one `limit_request_timeouts` context.

    The clients' hook lists are replaced rather than mutated, since another thread may be iterating over them.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._clients: list[httpx2.Client] = []
        self._upload_paths: set[bytes] = set()

    def attach_to_current_client(self) -> None:
        client = huggingface_hub.get_session()
        if client in self._clients:
            return
        self._clients.append(client)
        with _event_hooks_lock:
            client.event_hooks = {
                "request": [*client.event_hooks["request"], self._limit_timeouts],
                "response": [*client.event_hooks["response"], self._record_upload_paths],
            }

    def monitor_client(self, stop_event: threading.Event) -> None:
        """Attach to each new shared client until `stop_event` is set. A connection error replaces the client."""
        while not stop_event.wait(_CLIENT_POLL_SECONDS):
            if self._clients[-1].is_closed:
                self.attach_to_current_client()

    def detach_from_clients(self) -> None:
        own_hooks = (self._limit_timeouts, self._record_upload_paths)
        with _event_hooks_lock:
            for client in self._clients:
                client.event_hooks = {
                    event: [hook for hook in hooks if hook not in own_hooks]
                    for event, hooks in client.event_hooks.items()
                }

    def _limit_timeouts(self, request: httpx2.Request) -> None:
        if _active_hooks.get() is not self and request.url.raw_path not in self._upload_paths:
            return
        timeouts = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {
            phase: min(timeouts.get(phase) or self._timeout, self._timeout) for phase in _TIMEOUT_PHASES
        }

    def _record_upload_paths(self, response: httpx2.Response) -> None:
        """Record the URLs in a Git LFS batch response.

        `huggingface_hub` uploads to them from its own threads, which do not inherit `_active_hooks`. Only the path and
        query are recorded, since it may substitute the host.
        """
        if _active_hooks.get() is not self or not response.url.path.endswith(_LFS_BATCH_PATH):
            return
        response.read()
        with suppress(ValueError, httpx2.InvalidURL):  # `huggingface_hub` reports a malformed response.
            self._upload_paths.update(httpx2.URL(url).raw_path for url in _find_urls(response.json()))


def _find_urls(value: object) -> Iterator[str]:
    """Yield every HTTP URL in a JSON value."""
    if isinstance(value, dict):
        yield from _find_urls(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _find_urls(item)
    elif isinstance(value, str) and value.startswith(("http://", "https://")):
        yield value
