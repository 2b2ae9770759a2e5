"""This package's Hub requests time out, and the caller's requests and client are unchanged."""

import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils import http_backoff

from support.pairs import make_pair, make_source
from udcsit_builder import build, publish
from udcsit_datasets import load_dataset
from udcsit_datasets.io import hub as hub_calls

CALLER_TIMEOUT = 900


class RecordingTransport(httpx2.HTTPTransport):
    """A transport that records the method and the read timeout of each request.

    While `pending_errors` is not empty, a request raises one of them instead.
    """

    def __init__(self):
        super().__init__()
        self.methods = []
        self.timeouts = []
        self.pending_errors = []

    def handle_request(self, request):
        if self.pending_errors:
            raise self.pending_errors.pop()
        self.methods.append(request.method)
        self.timeouts.append(request.extensions["timeout"]["read"])
        return super().handle_request(request)


@pytest.fixture
def transport(hub, monkeypatch):
    """The transport of a caller's client factory, whose clients have a timeout of 900 s."""
    transport = RecordingTransport()
    # The factory has no public getter, so monkeypatch restores it by its private name.
    http_module = huggingface_hub.utils._http
    monkeypatch.setattr(http_module, "_GLOBAL_CLIENT_FACTORY", http_module._GLOBAL_CLIENT_FACTORY)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport, timeout=CALLER_TIMEOUT))
    yield transport
    huggingface_hub.close_session()


@pytest.fixture
def request_function(hub, repo_id):
    """A function that sends one request through the shared Hub client."""
    hub.create_repo(repo_id)
    return lambda: huggingface_hub.HfApi().list_repo_refs(repo_id, repo_type="dataset")


@pytest.fixture
def dataset_directory(tmp_path, request):
    """A dataset whose shards are in no cache."""
    make_source(tmp_path / "source", {"1": make_pair(zlib.crc32(request.node.name.encode()))})
    return build(tmp_path / "source", tmp_path / "dataset", align="none").output


def test_package_request_has_package_timeout(transport, request_function, repo_id):
    hub_calls.call_with_retries(repo_id, request_function)
    assert transport.timeouts == [hub_calls.TIMEOUT_SECONDS]


def test_caller_request_keeps_its_timeout_after_a_call(transport, request_function, repo_id):
    hub_calls.call_with_retries(repo_id, request_function)
    request_function()
    assert transport.timeouts[-1] == CALLER_TIMEOUT


def test_caller_request_keeps_its_timeout_during_a_call(transport, request_function, repo_id):
    with ThreadPoolExecutor(1) as caller_thread:
        caller_thread.submit(request_function).result()
        hub_calls.call_with_retries(repo_id, lambda: caller_thread.submit(request_function).result())
    assert transport.timeouts == [CALLER_TIMEOUT, CALLER_TIMEOUT]


def test_caller_client_is_unchanged_after_a_failed_call(transport, repo_id):
    client = huggingface_hub.get_session()
    with pytest.raises(ZeroDivisionError):
        hub_calls.call_with_retries(repo_id, lambda: 1 / 0)
    assert huggingface_hub.get_session() is client
    assert not client.is_closed
    assert client.event_hooks == {"request": [], "response": []}


def test_caller_factory_is_unchanged_after_a_call(transport, request_function, repo_id):
    hub_calls.call_with_retries(repo_id, request_function)
    huggingface_hub.close_session()
    request_function()
    assert transport.timeouts == [hub_calls.TIMEOUT_SECONDS, CALLER_TIMEOUT]
    assert huggingface_hub.get_session().event_hooks == {"request": [], "response": []}


def test_timeout_applies_after_a_connection_error_replaces_the_client(transport, hub, repo_id, monkeypatch):
    monkeypatch.setattr(time, "sleep", threading.Event().wait)  # The `hub` fixture shortens the backoff.
    first_client = huggingface_hub.get_session()
    transport.pending_errors.append(httpx2.ConnectError("connection refused"))
    hub_calls.call_with_retries(repo_id, lambda: http_backoff("GET", f"{hub.url}/api/datasets/{repo_id}"))
    assert first_client.is_closed
    assert transport.timeouts == [hub_calls.TIMEOUT_SECONDS]


def test_timeout_applies_to_parallel_lfs_uploads(transport, dataset_directory, repo_id, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    publish(dataset_directory, repo_id, tag="v1")
    assert transport.methods.count("PUT") > 1
    assert max(transport.timeouts) == hub_calls.TIMEOUT_SECONDS


def test_stream_requests_have_timeouts(transport, dataset_directory, repo_id, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)  # It applies to range reads.
    publish(dataset_directory, repo_id, tag="v1")
    transport.timeouts.clear()
    assert len(list(load_dataset(repo_id, split="train", revision="v1", streaming=True))) == 1
    assert max(transport.timeouts) <= hub_calls.TIMEOUT_SECONDS


def test_stalled_request_is_retried(request_function, hub, repo_id, monkeypatch):
    monkeypatch.setattr(hub_calls, "TIMEOUT_SECONDS", 0.5)
    hub.injected_errors = [("refs", "stall")]
    start_time = time.monotonic()
    hub_calls.call_with_retries(repo_id, request_function)
    assert not hub.injected_errors
    assert time.monotonic() - start_time < 50  # The mock Hub stalls for 60 s.
