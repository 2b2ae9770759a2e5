"""Measure the seconds from the start of an epoch to its first batch, with two workers, by start method.

Usage: python scripts/benchmarks/bench_workers.py [PAIRS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _bench import FULL_SIZE, load_previews, write_pairs
from udcsit_loaders import patch_loader

EPOCH_COUNT = 5


def build_in_subprocess(source, output_directory, compact):
    """Build in another process, so that the workers do not inherit the modules that the builder imports."""
    command = [sys.executable, "-m", "udcsit_builder", "build", source, "-o", output_directory, "--align", "none"]
    if compact:
        command.append("--compact")
    subprocess.run(command, check=True, capture_output=True)


def time_first_batches(directory, start_method):
    loader = patch_loader(directory, focus="flare", num_workers=2, multiprocessing_context=start_method)
    durations = []
    for _ in range(EPOCH_COUNT):
        start = time.perf_counter()
        batches = iter(loader)
        next(batches)
        durations.append(time.perf_counter() - start)
        list(batches)
    return durations


def main(pair_count=24):
    with tempfile.TemporaryDirectory() as directory:
        source = write_pairs(Path(directory, "source"), load_previews()[:pair_count], FULL_SIZE)
        for compact in (False, True):
            output_directory = Path(directory, f"compact-{compact}")
            build_in_subprocess(source, output_directory, compact)
            for start_method in (None, "forkserver"):
                durations = time_first_batches(output_directory, start_method)
                print(f"compact={compact}, {start_method or 'default'}: {min(durations):.2f} to {max(durations):.2f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
