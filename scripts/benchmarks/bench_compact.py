"""Compare a compact dataset with a plain one and a tuned memory-mapped loader, on frames with real sensor noise.

Usage: python scripts/benchmarks/bench_compact.py [PAIRS]
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from _bench import measure_step, read_private_memory_kib, use_one_core, write_real_noise_pairs
from bench_loader import BATCH_SIZE, compare_cold_loaders, compare_warm_loaders, create_tuned_loader
from udcsit_datasets.format.manifest import Manifest
from udcsit_loaders import patch_loader


def sum_shard_sizes(dataset_directory):
    return sum(shard.size for shard in Manifest.from_directory(dataset_directory).iterate_shards())


def benchmark_warm_cache(title, dataset_directories, worker_count):
    options = {
        "batch_size": BATCH_SIZE,
        "num_samples": 1600,
        "num_workers": worker_count,
        "persistent_workers": worker_count > 0,
    }
    loaders = {name: patch_loader(path, split="train", **options) for name, path in dataset_directories.items()}
    compare_warm_loaders(f"warm, {title}", loaders)


def benchmark_cold_cache(source, dataset_directories, pair_count):
    """Read one patch per frame from an empty page cache."""

    def create_udcsit_loader(path):
        return patch_loader(path, split="train", batch_size=BATCH_SIZE, patches_per_frame=1, seed=time.time_ns())

    loader_factories = {name: partial(create_udcsit_loader, path) for name, path in dataset_directories.items()}
    loader_factories["tuned"] = partial(create_tuned_loader, source, pair_count)
    compare_cold_loaders("cold", loader_factories, source.parent)


def measure_memory_growth(dataset_directory):
    loader = patch_loader(dataset_directory, split="train", batch_size=BATCH_SIZE, num_samples=400 * BATCH_SIZE)
    private_memory_mib = []
    for step, _ in enumerate(loader, start=1):
        if step % 100 == 0:
            private_memory_mib.append(read_private_memory_kib(os.getpid()) // 1024)
    print("private MB after each quarter of an epoch:", private_memory_mib)


def main(pair_count=48):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        source = write_real_noise_pairs(directory / "source", pair_count)
        measure_step("build --compact", "udcsit build source -o compact --compact", directory)
        measure_step("build", "udcsit build source -o plain", directory)
        dataset_directories = {"compact": directory / "compact", "plain": directory / "plain"}
        compact_size = sum_shard_sizes(dataset_directories["compact"])
        plain_size = sum_shard_sizes(dataset_directories["plain"])
        print(f"{compact_size / pair_count / 1e6:.1f} MB per pair, {plain_size / compact_size:.2f}× smaller than plain")

        os.sync()
        benchmark_cold_cache(source, dataset_directories, pair_count)
        benchmark_warm_cache("no workers", dataset_directories, worker_count=0)
        benchmark_warm_cache("2 workers", dataset_directories, worker_count=2)
        measure_memory_growth(dataset_directories["compact"])
        use_one_core()
        benchmark_warm_cache("one core", dataset_directories, worker_count=0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
