"""Compare `patch_loader` with the authors' loader and a tuned memory-mapped one, in pairs of patches per second.

Usage: python scripts/benchmarks/bench_loader.py [PAIRS]
"""

import mmap
import os
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from _bench import FULL_SIZE, load_previews, write_pairs
from udcsit_builder import build
from udcsit_datasets import load_dataset
from udcsit_loaders import patch_loader
from udcsit_loaders.transforms import RandomDihedral

BATCH_SIZE = 16
SAMPLE_COUNTS_BY_PATCH_SIZE = {64: 8000, 256: 1600, 800: 160}
TRANSFORMS = {
    "no transform": (None, 0),
    "torchvision flips": (v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]), 4),
    "RandomDihedral": (RandomDihedral(), 8),
}
"""Each transform, and the equivalent `symmetry_count` of `NpyPatchDataset`."""


class NpyPatchDataset(torch.utils.data.Dataset):
    """Random patches of .npy files in the official layout.

    Args:
        directory: The parent of `GT/` and `input/`.
        patch_size: The side length of a patch.
        sample_count: The length of the dataset.
        tuned: Whether to map each file once and convert only the crop, in one pass. Otherwise each sample loads two
            full frames, as the authors' loader does.
        symmetry_count: How many of the eight symmetries are sampled from. 0 disables augmentation.
    """

    def __init__(self, directory, patch_size, sample_count, tuned, symmetry_count=0):
        self.directory = directory
        self.patch_size = patch_size
        self.sample_count = sample_count
        self.tuned = tuned
        self.symmetry_count = symmetry_count
        self.file_names = sorted(path.name for path in (directory / "GT").iterdir())
        self.mapped_frames = {}
        self.seed = time.time_ns()

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        rng = np.random.default_rng([self.seed, index])
        top, left = (rng.integers(length - self.patch_size + 1) for length in FULL_SIZE)
        window = np.s_[top : top + self.patch_size, left : left + self.patch_size]
        symmetry = rng.integers(self.symmetry_count) if self.symmetry_count else 0
        sample = {}
        for key, role in (("lq", "input"), ("gt", "GT")):
            path = self.directory / role / self.file_names[index % len(self.file_names)]
            if not self.tuned:
                sample[key] = torch.from_numpy(np.load(path) / 1023)[window].permute(2, 0, 1)
                continue
            if path not in self.mapped_frames:
                self.mapped_frames[path] = np.asarray(np.load(path, mmap_mode="r"))
            crop = self.mapped_frames[path][window]
            if symmetry:  # These plain flips of the planes do not preserve the Bayer geometry.
                if symmetry & 4:
                    crop = crop.swapaxes(0, 1)
                crop = crop[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]
            sample[key] = torch.from_numpy(crop / np.float32(1023)).permute(2, 0, 1)
        return sample


def create_tuned_loader(source, sample_count):
    return DataLoader(NpyPatchDataset(source, 256, sample_count, tuned=True), batch_size=BATCH_SIZE)


def measure_throughput(loader):
    """Return the samples per second of one epoch. Every memory page of every batch is read, as in training."""
    sample_count = 0
    start = time.perf_counter()
    for batch in loader:
        sample_count += len(batch["lq"])
        for name in ("lq", "gt"):
            batch[name].numpy().ravel()[:: mmap.PAGESIZE // 4].sum()
    return sample_count / (time.perf_counter() - start)


def print_throughputs(title, throughputs):
    """Print each loader's throughput, and the speedup of the first loader over it."""
    first_throughput = next(iter(throughputs.values()))
    entries = [f"{name} {value:,.0f} ({first_throughput / value:.1f}×)" for name, value in throughputs.items()]
    print(f"{title}:", ", ".join(entries), flush=True)


def evict_from_page_cache(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def count_disk_bytes_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def compare_warm_loaders(title, loaders):
    """Print each loader's median throughput over three interleaved epochs, after one warm-up epoch."""
    rounds = [{name: measure_throughput(loader) for name, loader in loaders.items()} for _ in range(4)]
    medians = {name: statistics.median(throughputs[name] for throughputs in rounds[1:]) for name in loaders}
    print_throughputs(title, medians)


def compare_cold_loaders(title, loader_factories, data_directory):
    """Print each loader's median throughput, and its disk reads, with `data_directory` evicted from the page cache."""
    throughputs = {name: [] for name in loader_factories}
    bytes_per_patch = {}
    for _ in range(5):
        for name, create_loader in loader_factories.items():
            evict_from_page_cache(data_directory)
            loader = create_loader()
            initial_bytes = count_disk_bytes_read()
            throughputs[name].append(measure_throughput(loader))
            bytes_per_patch[name] = (count_disk_bytes_read() - initial_bytes) / len(loader.sampler)
            del loader  # Mapped pages cannot be evicted.
    print_throughputs(title, {name: statistics.median(values) for name, values in throughputs.items()})
    print("MB read per patch:", ", ".join(f"{name} {size / 1e6:.1f}" for name, size in bytes_per_patch.items()))


def benchmark_warm_cache(source, dataset_directory):
    ds = load_dataset(dataset_directory, split="train")
    cases = [(size, workers, name) for workers in (0, 2) for size in (64, 256) for name in TRANSFORMS]
    cases.append((800, 0, "no transform"))
    for size, worker_count, transform_name in cases:
        transform, symmetry_count = TRANSFORMS[transform_name]
        sample_count = SAMPLE_COUNTS_BY_PATCH_SIZE[size]
        options = {"batch_size": BATCH_SIZE, "num_workers": worker_count, "persistent_workers": worker_count > 0}
        create_loader = partial(patch_loader, ds, size=size, num_samples=sample_count, transform=transform, **options)
        tuned_dataset = NpyPatchDataset(source, size, sample_count // 2, tuned=True, symmetry_count=symmetry_count)
        loaders = {"udcsit": create_loader(), "tuned": DataLoader(tuned_dataset, **options)}
        if transform_name == "RandomDihedral":
            loaders["udcsit with maps"] = create_loader(maps=True)
        if size == 256 and worker_count == 0 and transform is None:
            loaders["authors"] = DataLoader(NpyPatchDataset(source, size, 2 * BATCH_SIZE, tuned=False), **options)
        compare_warm_loaders(f"warm, {size} px, {worker_count} workers, {transform_name}", loaders)


def benchmark_cold_cache(source, dataset_directory, pair_count):
    """Read each frame once from an empty page cache, as when the dataset is far larger than memory."""

    def create_udcsit_loader(patches_per_frame):
        ds = load_dataset(dataset_directory, split="train")
        return patch_loader(ds, batch_size=BATCH_SIZE, patches_per_frame=patches_per_frame, seed=time.time_ns())

    loader_factories = {
        "udcsit": partial(create_udcsit_loader, 1),
        "tuned": partial(create_tuned_loader, source, pair_count),
        "udcsit, 4 patches per frame": partial(create_udcsit_loader, 4),
    }
    compare_cold_loaders("cold, 256 px, 0 workers", loader_factories, source.parent)


def main(pair_count=48):
    with tempfile.TemporaryDirectory() as directory:
        source = write_pairs(Path(directory, "source"), load_previews()[:pair_count], FULL_SIZE)
        dataset_directory = build(source, Path(directory, "built"), align="none").output
        os.sync()
        benchmark_warm_cache(source, dataset_directory)
        benchmark_cold_cache(source, dataset_directory, pair_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
