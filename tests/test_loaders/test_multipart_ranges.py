"""Several byte ranges are fetched in one request where the server supports it, and are correct with every server."""

import asyncio
import math
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import http_server
from support.http_server import FileServer, Response, create_multipart_response, respond_with_status
from support.remote_datasets import FORMS, assert_source_patches, build_remote_dataset, disable_backoff
from udcsit_datasets import UdcsitError
from udcsit_datasets.io import remote
from udcsit_datasets.io.multipart import split_multipart_body
from udcsit_datasets.io.remote import run_coroutine
from udcsit_datasets.io.stores import open_store
from udcsit_loaders import patch_loader

FILE_SIZE = 20_000
CONTENT = np.random.default_rng(0).bytes(FILE_SIZE)
SPANS = [(10, 500), (3000, 3490), (19_000, 20_000)]
EXPECTED_PARTS = [CONTENT[start:stop] for start, stop in SPANS]


def send_reversed_parts(server, request, response):
    return create_multipart_response(CONTENT, request.multipart_ranges[::-1])


def send_shifted_parts(server, request, response):
    return create_multipart_response(
        CONTENT, [range(part.start - 1, part.stop - 1) for part in request.multipart_ranges]
    )


def send_first_range(server, request, response):
    return http_server.create_file_response(CONTENT, request.multipart_ranges[0])


def send_short_part(server, request, response):
    return Response(206, response.body.replace(EXPECTED_PARTS[1], EXPECTED_PARTS[1][:-1]), response.headers)


OTHER_RESPONSES = [
    http_server.ignore_range,
    respond_with_status(416),
    send_reversed_parts,
    send_shifted_parts,
    send_first_range,
    send_short_part,
]


@pytest.fixture
def server(monkeypatch):
    disable_backoff(monkeypatch)
    with FileServer({"file": CONTENT}) as server:
        server.supports_multipart = True
        yield server


@pytest.fixture
def store(server):
    return open_store(server.url)


def fetch_parts(store, spans=SPANS, size=FILE_SIZE):
    return list(map(bytes, run_coroutine(store.fetch_ranges("file", size, spans))))


def count_multipart_requests(server):
    return sum(bool(request.multipart_ranges) for request in server.request_log)


@pytest.mark.parametrize("form", FORMS)
def test_patches_from_multipart_responses_equal_source_frames(server, tmp_path, tmp_path_factory, form):
    dataset = build_remote_dataset(tmp_path_factory, form)
    loader = patch_loader(
        server.add_directory(dataset.directory), size=40, num_samples=64, raw=True, cache_dir=tmp_path
    )
    assert_source_patches(loader, dataset.pairs)
    assert count_multipart_requests(server)


def test_each_group_of_ranges_is_one_request(server, store):
    assert [fetch_parts(store), fetch_parts(store)] == [EXPECTED_PARTS] * 2
    assert len(server.request_log) == 2


@pytest.mark.parametrize("spans", [[(0, 100), (100, 200)], [(0, 100), (5000, 5000)], [(5000, 5100), (0, 100)]])
def test_adjacent_empty_and_descending_ranges_are_requested_separately(server, store, spans):
    assert fetch_parts(store, spans) == [CONTENT[start:stop] for start, stop in spans]
    assert count_multipart_requests(server) == 0


def test_server_without_support_is_probed_once(server, store):
    async def fetch_concurrently():
        return await asyncio.gather(*(store.fetch_ranges("file", FILE_SIZE, SPANS) for _ in range(4)))

    server.supports_multipart = False
    assert run_coroutine(fetch_concurrently()) == [EXPECTED_PARTS] * 4
    assert fetch_parts(store) == EXPECTED_PARTS
    assert count_multipart_requests(server) == 1


@pytest.mark.parametrize("status", [400, 500, 501])
def test_server_that_rejects_several_ranges_is_asked_for_single_ranges(server, store, status):
    server.inject_error(respond_with_status(status))
    assert fetch_parts(store) == EXPECTED_PARTS


@pytest.mark.parametrize("handler", OTHER_RESPONSES)
def test_response_with_other_content_is_replaced_by_single_ranges(server, store, handler):
    fetch_parts(store)
    server.inject_error(handler)
    assert [fetch_parts(store), fetch_parts(store)] == [EXPECTED_PARTS] * 2
    assert count_multipart_requests(server) == 2


@pytest.mark.parametrize("handler", [respond_with_status(503), http_server.truncate_transfer])
def test_transient_error_of_multipart_request_is_retried(server, store, handler):
    fetch_parts(store)
    server.inject_error(handler, count=2)
    assert fetch_parts(store) == EXPECTED_PARTS
    assert count_multipart_requests(server) == 4


def test_persistent_error_of_multipart_request_is_named(server, store):
    fetch_parts(store)
    server.inject_error(respond_with_status(503), count=math.inf)
    with pytest.raises(UdcsitError, match="file: the server answered 503"):
        fetch_parts(store)


def test_file_of_other_size_is_named(store):
    with pytest.raises(UdcsitError, match="corrupt shard: it has 20000 bytes, and should have 20001"):
        fetch_parts(store, size=20_001)


def test_cancelled_requests_release_their_slots(server, store):
    async def cancel_stalled_requests():
        requests = [store.fetch_ranges("file", FILE_SIZE, SPANS) for _ in range(remote.MAX_BULK_REQUESTS)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*requests), 0.1)
        async with asyncio.timeout(5), store.get_client().reserve_bulk_slots(remote.MAX_BULK_REQUESTS):
            pass

    fetch_parts(store)
    server.inject_error(http_server.stall_response, count=math.inf)
    run_coroutine(cancel_stalled_requests())


@given(st.lists(st.binary(min_size=1) | st.just(f"\r\n--{http_server.BOUNDARY}\r\n\r\n".encode()), min_size=2))
def test_parts_are_split_whatever_bytes_they_contain(parts):
    content = b"".join(parts)
    stops = list(accumulate(map(len, parts)))
    spans = list(zip([0, *stops], stops, strict=False))
    response = create_multipart_response(content, [range(*span) for span in spans])
    assert split_multipart_body(response.body, response.headers["Content-Type"], len(content), spans) == parts
