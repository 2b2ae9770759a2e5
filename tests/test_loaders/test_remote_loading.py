"""Datasets over HTTP and on the Hub give the same results as local ones, and fetch only what they need."""

import gc
import shutil
from itertools import islice, product

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

from support.downloads import make_feng_s, save_png
from support.http_server import FileServer
from support.hub import SignedUrlServer
from support.pairs import read_directory
from support.released import FORMAT_1
from support.remote_datasets import (
    FORMS,
    TRAIN_SHARD_PATTERN,
    assert_equal_batches,
    assert_source_patches,
    build_remote_dataset,
)
from udcsit_builder import build, publish
from udcsit_datasets import DatasetNotFoundError, UdcsitError, load_dataset
from udcsit_loaders import Patch, PatchDataset, evaluate, patch_loader

FLIPS = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])
OPTIONS = {"size": 40, "batch_size": 3}
REPO_ID = "lab/remote"


def add_noise(sample):
    return sample | {"lq": sample["lq"] + torch.rand(1)}


@pytest.fixture
def server():
    with FileServer() as server:
        yield server


@pytest.fixture(params=FORMS)
def dataset(request, tmp_path_factory):
    return build_remote_dataset(tmp_path_factory, request.param)


@pytest.fixture
def compact_dataset(tmp_path_factory):
    return build_remote_dataset(tmp_path_factory, "compact")


@pytest.fixture
def assert_remote_equals_local(server, tmp_path):
    def assert_equal_loaders(directory, **options):
        options = OPTIONS | options
        loader = patch_loader(server.add_directory(directory), cache_dir=tmp_path / "cache", **options)
        assert_equal_batches(loader, patch_loader(directory, **options))

    return assert_equal_loaders


@pytest.fixture
def signed_url_server(hub, compact_dataset):
    """The server that the Hub redirects to. REPO_ID has the compact dataset."""
    hub.create_repo(REPO_ID, files=read_directory(compact_dataset.directory))
    with SignedUrlServer() as hub.signed_url_server:
        yield hub.signed_url_server


@pytest.fixture(scope="module")
def rgb_directory(tmp_path_factory):
    """A source of uint8 RGB pairs with masks, whose splits have different shapes."""
    directory = tmp_path_factory.mktemp("rgb")
    for seed, (split, size) in enumerate([("train", (100, 132)), ("train", (100, 132)), ("test_sub", (90, 84))]):
        for role, gain in (("AlignFormer", 1), ("lq", 0.7), ("ref", 1)):
            save_png(directory / role / split / f"{seed}.png", seed, size, gain)
        mask = Image.fromarray(np.random.default_rng(seed).random(size) > 0.5).convert("L")
        (directory / "mask" / split).mkdir(parents=True, exist_ok=True)
        mask.save(directory / "mask" / split / f"{seed}.png")
    return directory


def count_shard_resolutions(hub):
    return sum("/resolve/" in line and TRAIN_SHARD_PATTERN in line for line in hub.request_log)


def test_patches_equal_source_frames(dataset, server, tmp_path):
    server.delay_seconds = 0.002
    url = server.add_directory(dataset.directory)
    assert_source_patches(patch_loader(url, cache_dir=tmp_path, raw=True, num_samples=24, **OPTIONS), dataset.pairs)


@pytest.mark.parametrize(
    "options",
    [
        {"where": {"glare": True}, "balance": "streak", "focus": "flare", "maps": True, "columns": ["scene"]},
        {"split": "train[3:6]+validation[1:]", "transform": FLIPS, "num_samples": 12},
        {"size": None, "split": "validation"},
        {"size": 70, "stride": 60, "split": "validation"},
    ],
    ids="-".join,
)
def test_batches_equal_local_batches(dataset, assert_remote_equals_local, options):
    assert_remote_equals_local(dataset.directory, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": add_noise, "patches_per_frame": 2},
        {"num_replicas": 2, "rank": 1},
        {"num_workers": 2},
        {"max_cache_bytes": 0},
        {"max_cache_bytes": 60_000},
        {"streaming": False},
    ],
    ids="-".join,
)
def test_compact_batches_equal_local_batches(compact_dataset, assert_remote_equals_local, options):
    assert_remote_equals_local(compact_dataset.directory, **options)


@pytest.mark.parametrize("compact", [True, False])
def test_masks_and_uint8_splits_of_different_shapes(rgb_directory, assert_remote_equals_local, tmp_path, compact):
    directory = build(rgb_directory, tmp_path / "built", compact=compact).output
    assert load_dataset(directory, split="train")[0]["mask"].any()
    assert_remote_equals_local(directory, split="train+test", transform=FLIPS, num_samples=9)


@pytest.mark.parametrize("compact", [True, False])
def test_mixture_of_local_bayer_and_remote_float_rgb(compact_dataset, server, tmp_path, compact):
    make_feng_s(tmp_path / "download", 1, 2, size=(144, 144))
    directory = build(tmp_path / "download", tmp_path / "built", compact=compact).output
    options = OPTIONS | {"balance": "source", "transform": FLIPS, "num_samples": 12, "cache_dir": tmp_path}
    assert_equal_batches(
        patch_loader({"bayer": compact_dataset.directory, "rgb": server.add_directory(directory)}, **options),
        patch_loader({"bayer": compact_dataset.directory, "rgb": directory}, **options),
    )


@pytest.mark.parametrize("name", ["udcsit", "lab"])
def test_format_1_dataset_equals_local(assert_remote_equals_local, tmp_path, name):
    FORMAT_1.extract_files(tmp_path)
    assert_remote_equals_local(tmp_path / name, focus="flare")


def test_file_url_equals_directory(compact_dataset):
    directory = compact_dataset.directory
    assert_equal_batches(patch_loader(directory.as_uri(), **OPTIONS), patch_loader(directory, **OPTIONS))


def test_tag_selects_published_revision(compact_dataset, server, tmp_path):
    publish(compact_dataset.directory, tmp_path / "lab", tag="v1")
    subset = build(compact_dataset.directory, tmp_path / "subset", where={"streak": True}).output
    publish(subset, tmp_path / "lab", tag="v2")
    url = server.add_directory(tmp_path / "lab")

    def list_ids(location, **options):
        return [batch["id"][0] for batch in patch_loader(location, size=None, batch_size=1, **options)]

    assert list_ids(url, cache_dir=tmp_path) == ["4", "36"]
    assert list_ids(f"{url}@v1", cache_dir=tmp_path) == ["1", "2", "3", "4", "6", "33", "36"]
    assert list_ids(url, revision="v1", cache_dir=tmp_path) == ["1", "2", "3", "4", "6", "33", "36"]
    with pytest.raises(DatasetNotFoundError, match="no revision 'v3'; it has v2, v1"):
        patch_loader(f"{url}@v3")


def test_resumed_loader_yields_remaining_batches(compact_dataset, server, tmp_path):
    url = server.add_directory(compact_dataset.directory)
    options = OPTIONS | {"num_samples": 15, "loader_class": StatefulDataLoader, "cache_dir": tmp_path}
    interrupted_loader = patch_loader(url, **options)
    first_batches = list(islice(interrupted_loader, 2))
    resumed_loader = patch_loader(url, **options)
    resumed_loader.load_state_dict(interrupted_loader.state_dict())
    assert_equal_batches([*first_batches, *resumed_loader], patch_loader(compact_dataset.directory, **options))


def test_spawned_worker_reads_url_and_hub(compact_dataset, server, signed_url_server, tmp_path):
    sources = {"url": server.add_directory(compact_dataset.directory), "hub": REPO_ID}
    # Like "spawn", "forkserver" pickles the dataset, but it does not import torch again.
    worker_options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    options = OPTIONS | {"streaming": True, "max_cache_bytes": 0, "raw": True, "cache_dir": tmp_path}
    assert_source_patches(patch_loader(sources, **options, **worker_options), compact_dataset.pairs)


def list_requested_ranges(server):
    return [
        byte_range for request in server.request_log for byte_range in request.multipart_ranges or [request.byte_range]
    ]


def test_window_fetches_only_its_blocks(compact_dataset, server, tmp_path):
    server.supports_multipart = True
    patches = PatchDataset(server.add_directory(compact_dataset.directory), cache_dir=tmp_path)
    patches[Patch(row=1, top=128, left=0, height=1, width=1)]  # This fetches the block tables.
    server.request_log.clear()
    patches[Patch(row=1, top=60, left=70, height=10, width=50)]

    shard = (compact_dataset.directory / compact_dataset.first_shard.path).read_bytes()
    row = pa.ipc.open_stream(shard).read_all().slice(1, 1).to_pylist()[0]
    expected_chunks = []
    for column, block_index in product(("lq", "gt"), (1, 4)):
        start, stop = np.frombuffer(row[column]["blocks"], "<u4").reshape(-1, 4)[block_index, :2]
        expected_chunks.append(row[column]["blosc2"][start:stop])
    fetched_chunks = [shard[byte_range.start : byte_range.stop] for byte_range in list_requested_ranges(server)]
    assert sorted(fetched_chunks) == sorted(expected_chunks)


def test_plain_window_fetches_only_its_bands(server, tmp_path, tmp_path_factory):
    server.supports_multipart = True
    patches = PatchDataset(
        server.add_directory(build_remote_dataset(tmp_path_factory, "plain").directory), cache_dir=tmp_path
    )
    server.request_log.clear()
    patches[Patch(row=1, top=60, left=70, height=10, width=50)]
    band_bytes = (72 - 56) * 140 * 2
    assert list(map(len, list_requested_ranges(server))) == [band_bytes] * 8


def test_cached_patches_are_not_fetched_again(dataset, server, tmp_path):
    url = server.add_directory(dataset.directory)
    list(patch_loader(url, cache_dir=tmp_path, **OPTIONS))
    server.request_log.clear()
    assert_source_patches(patch_loader(url, cache_dir=tmp_path, raw=True, **OPTIONS), dataset.pairs)
    assert not server.list_requests(r"\.arrow$")


@pytest.mark.parametrize(
    "corrupt_entry", [lambda content: content[: len(content) // 2], lambda content: b"\xff" * len(content)]
)
def test_corrupt_cache_entries_are_fetched_again(dataset, server, tmp_path, corrupt_entry):
    loader = patch_loader(server.add_directory(dataset.directory), cache_dir=tmp_path, raw=True, **OPTIONS)
    list(loader)
    for path in tmp_path.glob("*/blocks/*"):
        path.write_bytes(corrupt_entry(path.read_bytes()))
    loader.sampler.set_epoch(0)
    assert_source_patches(loader, dataset.pairs)


def test_fetched_blocks_are_freed_without_garbage_collection(compact_dataset, server, tmp_path):
    server.delay_seconds = 0.002
    loader = patch_loader(
        server.add_directory(compact_dataset.directory), cache_dir=tmp_path, max_cache_bytes=0, size=None, batch_size=1
    )
    gc.disable()
    try:
        list(loader)
        server.request_log.clear()
        list(loader)
    finally:
        gc.enable()
    # Blocks that were still in memory would not be requested. The shard has 5 pairs with 3 rows of blocks.
    assert len(server.list_requests(compact_dataset.first_shard.path)) == 5 * 2 * 3


def test_loader_survives_deletion_of_cache(compact_dataset, server, tmp_path):
    loader = patch_loader(server.add_directory(compact_dataset.directory), cache_dir=tmp_path, raw=True, **OPTIONS)
    list(loader)
    shutil.rmtree(tmp_path / "udcsit-datasets")
    assert_source_patches(loader, compact_dataset.pairs)


def test_hub_streaming_resolves_each_shard_once(compact_dataset, hub, signed_url_server, tmp_path):
    for _ in range(2):
        loader = patch_loader(REPO_ID, streaming=True, cache_dir=tmp_path, max_cache_bytes=0, raw=True, **OPTIONS)
        assert_source_patches(loader, compact_dataset.pairs)
    assert count_shard_resolutions(hub) == 2
    assert all(request.byte_range for request in signed_url_server.list_requests(TRAIN_SHARD_PATTERN))


def test_hub_stream_resolves_each_shard_once(hub, signed_url_server, tmp_path):
    stream = load_dataset(REPO_ID, split="train", streaming=True, cache_dir=tmp_path)
    assert len([*stream, *stream]) == 14
    assert count_shard_resolutions(hub) == 2


def test_expired_signatures_are_renewed_once(compact_dataset, hub, signed_url_server, tmp_path):
    loader = patch_loader(REPO_ID, streaming=True, cache_dir=tmp_path, max_cache_bytes=0, raw=True, **OPTIONS)
    list(loader)
    signed_url_server.expire_signatures()
    assert_source_patches(loader, compact_dataset.pairs)
    assert count_shard_resolutions(hub) == 4


def test_rejected_signature_is_named_without_its_value(signed_url_server, tmp_path):
    signed_url_server.is_authorized = lambda request: TRAIN_SHARD_PATTERN not in request.path
    with pytest.raises(UdcsitError, match=f"{REPO_ID}/train/.*access was denied") as error_info:
        patch_loader(REPO_ID, streaming=True, cache_dir=tmp_path, **OPTIONS)
    assert "Signature=" not in str(error_info.value)
    assert error_info.value.__context__ is None


def test_hub_token_is_not_sent_to_signed_urls(hub, signed_url_server, tmp_path):
    list(patch_loader(REPO_ID, streaming=True, cache_dir=tmp_path, **OPTIONS))
    assert signed_url_server.request_log
    assert hub.token not in repr(signed_url_server.request_log)


def test_hub_streaming_reads_shards_that_are_not_redirected(compact_dataset, hub, tmp_path):
    hub.create_repo(REPO_ID, files=read_directory(compact_dataset.directory))
    hub.injected_errors = [("HEAD .*/train/", 429), ("GET .*/train/", 503)]
    loader = patch_loader(REPO_ID, streaming=True, cache_dir=tmp_path, raw=True, split="train[:3]", **OPTIONS)
    assert_source_patches(loader, compact_dataset.pairs)
    assert not hub.injected_errors


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_returns_source_frames(dataset, server, tmp_path, streaming):
    splits = load_dataset(server.add_directory(dataset.directory), streaming=streaming, cache_dir=tmp_path)
    rows = {row["id"]: (row["gt"], row["lq"]) for split in splits.values() for row in split}
    np.testing.assert_equal(rows, dataset.pairs)


def test_load_dataset_downloads_only_requested_split_once(compact_dataset, server, tmp_path):
    url = server.add_directory(compact_dataset.directory)
    for _ in range(2):
        load_dataset(url, split="validation", cache_dir=tmp_path)
    (request,) = server.list_requests(r"\.arrow$")
    assert "/validation/" in request.path


def test_evaluate_gives_local_scores(compact_dataset, server, tmp_path):
    scores = evaluate(None, server.add_directory(compact_dataset.directory), cache_dir=tmp_path, progress=False)
    assert str(scores) == str(evaluate(None, compact_dataset.directory, progress=False))
