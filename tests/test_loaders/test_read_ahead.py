"""Reading ahead of the sampler on threads, which must change nothing but the time that a batch takes."""

import gc
import threading
import weakref
from concurrent.futures import Future
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from udcsit_builder import build
from udcsit_datasets import UdcsitError
from udcsit_loaders import PatchDataset, RandomPatchSampler, patch_loader
from udcsit_loaders.batching import read_ahead
from udcsit_loaders.batching.reader import BatchReader

SIZE = 24


@pytest.fixture(scope="module")
def compact_directory(small_dataset, tmp_path_factory):
    return build(small_dataset.directory, tmp_path_factory.mktemp("read-ahead") / "compact", compact=True).output


@pytest.fixture
def loaded_batches(monkeypatch):
    """The patches and the thread of each call of `BatchReader.load_batch`."""
    calls = []
    load_batch = BatchReader.load_batch

    def record_call(reader, sources, patches, *args, **kwargs):
        calls.append((list(patches), threading.current_thread()))
        return load_batch(reader, sources, patches, *args, **kwargs)

    monkeypatch.setattr(BatchReader, "load_batch", record_call)
    return calls


def list_locations(batches):
    return [
        location
        for batch in batches
        for location in zip(batch["id"], batch["top"].tolist(), batch["left"].tolist(), strict=True)
    ]


def assert_matches_source(batch, source_pairs):
    for index, (pair_id, top, left) in enumerate(list_locations([batch])):
        for name, frame in zip(("gt", "lq"), source_pairs[pair_id], strict=True):
            expected = frame[:, top : top + SIZE, left : left + SIZE] / np.float32(1023)
            assert np.array_equal(batch[name][index], expected)


@given(st.integers(1, 60), st.integers(1, 9), st.booleans(), st.integers(0, 99))
def test_batches_are_the_samplers_patches_in_order(
    compact_directory, small_dataset, sample_count, batch_size, drop_last, seed
):
    options = {"size": SIZE, "num_samples": sample_count, "seed": seed}
    batches = list(patch_loader(compact_directory, batch_size=batch_size, drop_last=drop_last, **options))
    ids = PatchDataset(compact_directory).pairs.ids
    expected = [(ids[patch.row], patch.top, patch.left) for patch in RandomPatchSampler(compact_directory, **options)]
    kept_count = sample_count - sample_count % batch_size if drop_last else sample_count
    assert list_locations(batches) == expected[:kept_count]
    for batch in batches:
        assert_matches_source(batch, small_dataset.pairs)


def test_each_batch_is_decoded_once_and_on_another_thread(compact_directory, loaded_batches):
    list(patch_loader(compact_directory, size=SIZE, batch_size=4, num_samples=40))
    assert len(loaded_batches) == 10
    assert threading.current_thread() not in [thread for _, thread in loaded_batches]


def test_next_batch_is_decoded_before_it_is_requested(compact_directory, monkeypatch):
    decoded_batches = threading.Semaphore(0)
    load_batch = BatchReader.load_batch

    def count_call(*args, **kwargs):
        batch = load_batch(*args, **kwargs)
        decoded_batches.release()
        return batch

    monkeypatch.setattr(BatchReader, "load_batch", count_call)
    batches = iter(patch_loader(compact_directory, size=SIZE, batch_size=4))
    next(batches)
    assert decoded_batches.acquire(timeout=30)
    assert decoded_batches.acquire(timeout=30)


def test_decoded_batches_stay_within_the_memory_limit(compact_directory, loaded_batches, monkeypatch):
    batch_bytes = 2 * 4 * 4 * SIZE * SIZE * np.dtype(np.float32).itemsize
    monkeypatch.setattr(read_ahead, "_MAX_DECODED_BYTES", batch_bytes)
    loader = patch_loader(compact_directory, size=SIZE, batch_size=4, num_samples=200)
    for consumed_count, _ in enumerate(loader, start=1):
        assert len(loaded_batches) <= consumed_count + 1


def test_consumed_batch_is_freed_during_the_epoch(compact_directory):
    batches = iter(patch_loader(compact_directory, size=SIZE, batch_size=4))
    reference = weakref.ref(next(batches)["lq"])
    list(islice(batches, 5))
    assert reference() is None


def test_abandoned_epoch_cancels_its_remote_requests(compact_directory, monkeypatch):
    requests = []

    def create_request(*_):
        request = Future()
        requests.append(request)
        return [request]

    batches = iter(patch_loader(compact_directory, size=SIZE, batch_size=4, num_samples=400))
    next(batches)
    monkeypatch.setattr(BatchReader, "is_prefetch_useful", lambda *_: True)
    monkeypatch.setattr(BatchReader, "prefetch_patches", create_request)
    list(islice(batches, 3))
    del batches
    gc.collect()
    for request in list(requests):
        is_done = threading.Event()
        request.add_done_callback(lambda _, event=is_done: event.set())
        assert is_done.wait(30)
        assert request.cancelled()


def test_error_is_raised_at_the_batch_that_causes_it(compact_directory, monkeypatch):
    loader = patch_loader(compact_directory, size=SIZE, batch_size=4)
    failing_row = list(loader.sampler)[13].row
    loader.sampler.set_epoch(0)
    read_window = loader.dataset.pairs.read_window

    def fail_on_row(name, row, *window):
        if row == failing_row:
            raise UdcsitError("injected error")
        return read_window(name, row, *window)

    monkeypatch.setattr(loader.dataset.pairs, "read_window", fail_on_row)
    batches = iter(loader)
    assert len(list(islice(batches, 3))) == 3
    with pytest.raises(UdcsitError, match="injected error"):
        next(batches)


def test_transform_runs_on_the_calling_thread_and_only_for_requested_batches(compact_directory):
    threads = []

    def record_thread(sample):
        threads.append(threading.current_thread())
        return sample

    list(islice(patch_loader(compact_directory, size=SIZE, batch_size=4, transform=record_thread), 2))
    assert threads == [threading.current_thread()] * 8


def test_saved_state_excludes_the_batches_that_were_read_ahead(compact_directory):
    options = {"size": SIZE, "batch_size": 4, "loader_class": StatefulDataLoader}
    expected = list_locations(patch_loader(compact_directory, **options))
    loader = patch_loader(compact_directory, **options)
    first_batches = list(islice(loader, 3))
    resumed_loader = patch_loader(compact_directory, **options)
    resumed_loader.load_state_dict(loader.state_dict())
    assert list_locations([*first_batches, *resumed_loader]) == expected


def test_two_samplers_of_one_dataset_can_alternate(compact_directory, small_dataset):
    dataset = PatchDataset(compact_directory)
    loaders = [DataLoader(dataset, 4, sampler=RandomPatchSampler(dataset, SIZE, seed=seed)) for seed in (1, 2)]
    for first_batch, second_batch in zip(*loaders, strict=True):
        assert list_locations([first_batch]) != list_locations([second_batch])
        assert_matches_source(first_batch, small_dataset.pairs)
        assert_matches_source(second_batch, small_dataset.pairs)


def test_custom_batch_sampler_gets_its_own_groups(compact_directory, small_dataset):
    dataset = PatchDataset(compact_directory)
    patches = iter(RandomPatchSampler(dataset, SIZE))
    groups = (list(islice(patches, length)) for length in (2, 5, 1, 7))
    batches = list(DataLoader(dataset, batch_sampler=groups, collate_fn=PatchDataset.collate))
    assert [len(batch["id"]) for batch in batches] == [2, 5, 1, 7]
    for batch in batches:
        assert_matches_source(batch, small_dataset.pairs)


def test_workers_can_be_forked_while_another_loader_reads_ahead(compact_directory):
    options = {"size": SIZE, "batch_size": 4, "num_samples": 24}
    batches = iter(patch_loader(compact_directory, **options))
    first_batch = next(batches)
    worker_batches = list(patch_loader(compact_directory, num_workers=1, **options))
    for actual, expected in zip([first_batch, *batches], worker_batches, strict=True):
        assert torch.equal(actual["lq"], expected["lq"])
