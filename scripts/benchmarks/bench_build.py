"""Compare `udcsit build` with `Dataset.from_generator(...).save_to_disk(...)` on full-size pairs, and with `tar -xzf`.

Usage: python scripts/benchmarks/bench_build.py [PAIRS] [--rounds N] [--source DIRECTORY] [--no-archive]

Each method is timed as a whole process, from a source in the page cache. All but `tar` flush their output to the disk.
`dd` writes as many bytes as the uncompressed frames have, which shows the disk's limit. TMPDIR selects the disk.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from _bench import FULL_SIZE, write_real_noise_pairs

PAIR_BYTES = 2 * 4 * math.prod(FULL_SIZE) * 2
UPSTREAM_SCRIPT = Path(__file__).resolve().with_name("upstream_build.py")


def create_udcsit_commands(source):
    command = [sys.executable, "-m", "udcsit_builder", "build", source, "-o", "output"]
    return {"udcsit build": command, "udcsit build --compact": [*command, "--compact"]}


def measure_command(command):
    """Run `command` in a new directory, and return its wall time and its CPU time, in seconds."""
    os.sync()
    with tempfile.TemporaryDirectory() as working_directory:
        initial_times = os.times()
        start = time.perf_counter()
        process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=False)
        wall_time = time.perf_counter() - start
        final_times = os.times()
    if process.returncode:
        raise SystemExit(f"{command} failed: {process.stderr}")
    user_time = final_times.children_user - initial_times.children_user
    system_time = final_times.children_system - initial_times.children_system
    return wall_time, user_time + system_time


def compare_commands(commands, pair_count, round_count):
    """Print the median times of each command, and its wall time relative to that of `udcsit build`."""
    times_by_name = {name: [] for name in commands}
    run_order = deque(commands)
    for _ in range(round_count):
        for name in run_order:
            times_by_name[name].append(measure_command(commands[name]))
        run_order.rotate(-1)  # The order matters, since a run reuses the memory that the previous one freed.
    udcsit_median = statistics.median(wall_time for wall_time, _ in times_by_name["udcsit build"])
    for name, times in times_by_name.items():
        wall_times, cpu_times = zip(*times, strict=True)
        median = statistics.median(wall_times)
        print(
            f"{name:28} {median:6.2f} s ({min(wall_times):.2f} to {max(wall_times):.2f})  "
            f"{median / pair_count * 1e3:4.0f} ms per pair  {median / udcsit_median:.2f}×  "
            f"CPU {statistics.median(cpu_times):.2f} s",
            flush=True,
        )


def compare_on_directory(source, round_count):
    pair_count = len(list(source.glob("input/*.npy")))
    commands = create_udcsit_commands(source) | {
        "from_generator, 1 process": [sys.executable, UPSTREAM_SCRIPT, source, "output", "1"],
        "from_generator, 2 processes": [sys.executable, UPSTREAM_SCRIPT, source, "output", "2"],
        "dd": ["dd", "if=/dev/zero", "of=output", f"bs={PAIR_BYTES}", f"count={pair_count}", "conv=fsync"],
    }
    compare_commands(commands, pair_count, round_count)


def compare_on_archive(directory, pair_count, round_count):
    write_real_noise_pairs(directory / "subset", pair_count)
    archive = directory / "subset.tar.gz"
    subprocess.run(["tar", "-czf", archive.name, "subset"], cwd=directory, check=True)
    commands = create_udcsit_commands(archive) | {"tar -xzf": ["tar", "-xzf", archive]}
    compare_commands(commands, pair_count, round_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pairs", type=int, nargs="?", default=48, help="the number of pairs to generate")
    parser.add_argument("--rounds", type=int, default=5, help="the number of runs of each method")
    parser.add_argument("--source", type=Path, help="existing full-size pairs in GT/ and input/")
    parser.add_argument("--no-archive", action="store_true", help="skip the comparison with tar")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source = arguments.source or write_real_noise_pairs(Path(directory, "source"), arguments.pairs)
        compare_on_directory(source.resolve(), arguments.rounds)
        if not arguments.no_archive:
            archived_pair_count = max(1, arguments.pairs // 4)  # gzip takes seconds to compress one pair
            compare_on_archive(Path(directory), archived_pair_count, arguments.rounds)


if __name__ == "__main__":
    main()
