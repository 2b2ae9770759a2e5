"""Compare `patch_loader` on compact data with TensorStore: warm, cold, and over a simulated link. Patches are 256 px.

Usage: python scripts/benchmarks/bench_tensorstore.py [PAIRS]

It needs `pip install tensorstore`. TensorStore reads sharded Zarr 3 with Blosc and Zstandard, at each tile size and
concurrency, and only its best result is printed. For the link, both datasets are served as 2,340 pairs that repeat the
PAIRS stored ones under other names, so no cache can benefit from the repetition. The loader is timed with a server that
sends one range per request, as S3 does, and with one that sends several, as nginx does. TensorStore requests only one.
"""

import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorstore
import torch

from _bench import FULL_SIZE, write_real_noise_pairs
from bench_loader import BATCH_SIZE, evict_from_page_cache, measure_throughput, print_throughputs
from udcsit_builder import build
from udcsit_builder.storage.writer import ShardWriter
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.io.shards import map_shard
from udcsit_loaders import PatchDataset, patch_loader

PATCH_SIZE = 256
TILE_SIZES = (32, 64, 128, 256)
READ_AHEAD_BATCH_COUNTS = (1, 4)
HTTP_CONCURRENCIES = (32, 128)
ROLES = {"lq": "input", "gt": "GT"}
REMOTE_PAIR_COUNT = 2340
DELAY_SECONDS = 0.03
LINK_BYTES_PER_SECOND = 100e6
STEP_SECONDS = 0.02


def write_zarr(source, directory, pair_count, tile_size):
    """Write one array for each role, with one shard per frame. Its later frames are links to the first ones."""
    blosc = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}}
    sharding = {"chunk_shape": [1, 4, tile_size, tile_size], "codecs": [{"name": "bytes"}, blosc]}
    metadata = {
        "shape": [REMOTE_PAIR_COUNT, 4, *FULL_SIZE],
        "data_type": "uint16",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 4, *FULL_SIZE]}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    for name, role in ROLES.items():
        specification = {"driver": "zarr3", "kvstore": f"file://{directory / name}", "metadata": metadata}
        array = tensorstore.open(specification, create=True).result()
        for row in range(pair_count):
            array[row] = np.load(source / role / f"{row + 1}.npy").transpose(2, 0, 1).astype(np.uint16)
        for row in range(pair_count, REMOTE_PAIR_COUNT):
            (directory / name / "c" / str(row)).symlink_to(str(row % pair_count))


def write_repeated_dataset(dataset_directory, directory):
    """Write a manifest and annotations for `REMOTE_PAIR_COUNT` pairs, whose shards are links to the dataset's."""
    manifest = Manifest.from_directory(dataset_directory)
    split = manifest.splits["train"]
    (directory / "train").mkdir(parents=True)
    shards = []
    for index, shard in enumerate(cycle(split.shards)):
        if sum(link.rows for link in shards) >= REMOTE_PAIR_COUNT:
            break
        sha256 = hashlib.sha256(str(index).encode()).hexdigest()  # It is the cache key.
        shards.append(shard.model_copy(update={"path": f"train/pairs-{index}.arrow", "sha256": sha256}))
        (directory / shards[-1].path).symlink_to(dataset_directory / shard.path)
    row_count = sum(shard.rows for shard in shards)
    stored_table = map_shard(dataset_directory, split.annotations)
    table = pa.concat_tables([stored_table] * (row_count // len(stored_table) + 1)).slice(0, row_count)
    with ShardWriter(directory, table.schema) as writer:
        for batch in table.to_batches():
            writer.write_batch(batch)
        annotations = writer.finalize_shard(directory, "annotations/train")
    preview = split.preview.model_copy(update={"rows": row_count})
    split = split.model_copy(update={"shards": shards, "annotations": annotations, "preview": preview})
    pairs = [
        pair.model_copy(update={"id": str(row)}) for row, pair in enumerate(islice(cycle(manifest.pairs), row_count))
    ]
    manifest = manifest.model_copy(update={"splits": {"train": split}, "pairs": pairs})
    (directory / "manifest.json").write_text(manifest.to_json())


def create_tensorstore_loader(url, patches, read_ahead_count, http_concurrency=32):
    """Open the arrays, and return an iterator over float32 batches of `patches` that reads some batches ahead."""
    context = tensorstore.Context({"http_request_concurrency": {"limit": http_concurrency}})
    arrays = {
        name: tensorstore.open({"driver": "zarr3", "kvstore": f"{url}/{name}/"}, context=context).result()
        for name in ROLES
    }

    def start_batch(batch_patches):
        windows = [
            np.s_[row, :, top : top + height, left : left + width]
            for row, top, left, height, width, *_ in batch_patches
        ]
        return {
            name: tensorstore.stack([array[window].translate_to[0] for window in windows]).read()
            for name, array in arrays.items()
        }

    def finish_batch(futures):
        return {name: torch.from_numpy(future.result() / np.float32(1023)) for name, future in futures.items()}

    def generate_batches():
        pending_batches = deque()
        for start in range(0, len(patches), BATCH_SIZE):
            pending_batches.append(start_batch(patches[start : start + BATCH_SIZE]))
            if len(pending_batches) > read_ahead_count:
                yield finish_batch(pending_batches.popleft())
        yield from map(finish_batch, pending_batches)

    return generate_batches()


def create_udcsit_loader(location, sample_count, **options):
    return patch_loader(location, size=PATCH_SIZE, batch_size=BATCH_SIZE, num_samples=sample_count, **options)


def list_patches(location, sample_count):
    return list(create_udcsit_loader(location, sample_count).sampler)


def compare_with_best_rival(title, create_loader, rival_factories, round_count, prepare_round=lambda: None):
    """Try each rival once, and print the median throughputs of the best one and of `create_loader`, interleaved."""

    def measure_factory(factory):
        prepare_round()
        return measure_throughput(factory())

    best_name = max(rival_factories, key=lambda name: measure_factory(rival_factories[name]))
    factories = {"patch_loader": create_loader, f"TensorStore {best_name}": rival_factories[best_name]}
    rounds = [{name: measure_factory(factory) for name, factory in factories.items()} for _ in range(round_count)]
    print_throughputs(title, {name: statistics.median(result[name] for result in rounds) for name in factories})


def benchmark_local_reads(directory, pair_count):
    dataset_directory = directory / "compact"

    def list_rivals(sample_count):
        patches = list_patches(dataset_directory, sample_count)
        return {
            f"(tile {tile_size}, {count} ahead)": partial(
                create_tensorstore_loader, f"file://{directory}/zarr{tile_size}", patches, count
            )
            for tile_size, count in product(TILE_SIZES, READ_AHEAD_BATCH_COUNTS)
        }

    for tile_size in TILE_SIZES:  # Load the files into the page cache.
        measure_throughput(list_rivals(800)[f"(tile {tile_size}, 1 ahead)"]())
    compare_with_best_rival("warm", partial(create_udcsit_loader, dataset_directory, 800), list_rivals(800), 5)
    # With more patches per frame, a cold run would become a warm one.
    cold_count = 4 * pair_count
    evict_files = partial(evict_from_page_cache, directory)
    create_cold_loader = partial(create_udcsit_loader, dataset_directory, cold_count)
    compare_with_best_rival("cold", create_cold_loader, list_rivals(cold_count), 5, evict_files)


def benchmark_step_wait(directory):
    """Print how long a training step waits for each batch after the first, while the page cache keeps being evicted."""
    waits = []
    for _ in range(5):
        evict_from_page_cache(directory / "compact")
        batches = iter(create_udcsit_loader(directory / "compact", 16 * BATCH_SIZE))
        next(batches)
        for _ in range(15):
            time.sleep(STEP_SECONDS)  # The CPU is idle, as while it waits for a GPU.
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
        del batches  # Mapped pages cannot be evicted.
    mean_wait = statistics.mean(waits)
    print(
        f"cold, wait of a {STEP_SECONDS * 1e3:.0f} ms step: {mean_wait * 1e3:.1f} ms ({mean_wait / STEP_SECONDS:.0%})"
    )


@contextmanager
def serve_directory(directory, *options):
    """Yield the URL of `directory` behind the simulated link. `options` are those of the server."""
    arguments = Path(__file__).with_name("delayed_server.py"), directory, DELAY_SECONDS, LINK_BYTES_PER_SECOND, *options
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def count_sent_bytes(url):
    with urllib.request.urlopen(f"{url}/byte-count") as response:
        return int(response.read())


def count_needed_bytes(dataset_directory, patches):
    """Return the size of the distinct blocks that `patches` overlap."""
    pairs = PatchDataset(dataset_directory).pairs
    sizes = {}
    for name, (row, top, left, height, width, *_) in product(ROLES, patches):
        frame = pairs.get_column(name)[row % len(pairs)]
        for run in frame.list_block_runs(range(top, top + height), range(left, left + width)):
            sizes |= {(name, row, index): int(frame.stops[index] - frame.starts[index]) for index in run}
    return sum(sizes.values())


def time_remote_epoch(title, directory, url):
    """Time one epoch from an empty cache, print its use of the link, and return the loader and its throughput."""
    shutil.rmtree(directory / "cache", ignore_errors=True)
    loader = create_udcsit_loader(f"{url}/repeated", REMOTE_PAIR_COUNT, cache_dir=directory / "cache")
    patches = list(loader.sampler)
    initial_byte_count = count_sent_bytes(url)
    loader.sampler.set_epoch(0)
    throughput = measure_throughput(loader)
    byte_count = count_sent_bytes(url) - initial_byte_count
    link_fraction = byte_count / len(patches) * throughput / LINK_BYTES_PER_SECOND
    overhead = byte_count / count_needed_bytes(directory / "compact", patches)
    print(f"{title}: {link_fraction:.0%} of the link, {overhead:.2f}× the bytes of the needed blocks")
    return loader, throughput


def benchmark_remote_reads(directory, url):
    """Time one epoch from an empty cache with each kind of server, and then the same patches from the cache."""
    start = time.perf_counter()
    next(iter(create_udcsit_loader(f"{url}/repeated", REMOTE_PAIR_COUNT, cache_dir=directory / "first-cache")))
    print(f"remote, first batch of {REMOTE_PAIR_COUNT:,} pairs: {time.perf_counter() - start:.1f} s")
    time.sleep(2)  # The abandoned requests would use the link.

    throughputs = {}
    with serve_directory(directory, "multipart") as multipart_url:
        for title, server_url in (("remote, multipart", multipart_url), ("remote, single ranges", url)):
            loader, throughputs[title] = time_remote_epoch(title, directory, server_url)

    loader.sampler.set_epoch(0)
    patches = list(loader.sampler)
    rival_patches = [patch for patch in patches if patch.row < REMOTE_PAIR_COUNT][:640]
    rival_throughputs = {
        f"TensorStore (tile {tile_size}, {concurrency} requests)": measure_throughput(
            create_tensorstore_loader(f"{url}/zarr{tile_size}", rival_patches, 8, concurrency)
        )
        for tile_size, concurrency in product(TILE_SIZES, HTTP_CONCURRENCIES)
    }
    best_name = max(rival_throughputs, key=rival_throughputs.get)
    for title, throughput in throughputs.items():
        print_throughputs(title, {"patch_loader": throughput, best_name: rival_throughputs[best_name]})

    local_loader = create_udcsit_loader(directory / "compact", REMOTE_PAIR_COUNT)
    measure_throughput(local_loader)
    loader.sampler.set_epoch(0)
    print_throughputs("remote, cached", {"URL": measure_throughput(loader), "local": measure_throughput(local_loader)})


def write_datasets(directory, pair_count):
    source = write_real_noise_pairs(directory / "source", pair_count)
    write_repeated_dataset(build(source, directory / "compact", compact=True).output, directory / "repeated")
    for tile_size in TILE_SIZES:
        write_zarr(source, directory / f"zarr{tile_size}", pair_count, tile_size)
    os.sync()


def main(pair_count=48):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_datasets(directory, pair_count)
        benchmark_local_reads(directory, pair_count)
        benchmark_step_wait(directory)
        with serve_directory(directory) as url:
            benchmark_remote_reads(directory, url)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
