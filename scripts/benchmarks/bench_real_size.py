"""Time every command and public function on simulated pairs, and print a Markdown table.

Usage: python scripts/benchmarks/bench_real_size.py PAIRS [HEIGHT WIDTH] [--skip NAME]...

The pairs are built from an archive in the official layout, as a plain and as a compact dataset. The remote dataset is
the compact one, served over HTTP on loopback, and each of its measurements starts with an empty cache. The rows are
defined in `real_size_steps.py`. A full-size pair needs about 160 MB of free disk space, in the directory that TMPDIR
names. LPIPS and the perceptual loss download VGG-16 unless it is cached.
"""

import argparse
import io
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import igzip

from _bench import FULL_SIZE, enlarge_frame, get_samples_directory, load_previews, read_private_memory_kib
from real_size_steps import (
    ARCHIVE_NAME,
    FORMS,
    IMPORTS,
    PRELOADED_MODULES,
    SMALL_ARCHIVE_NAME,
    SMALL_FRAME_SIZE,
    SMALL_PAIR_COUNT,
    STEPS,
    Command,
)

POLL_INTERVAL_SECONDS = 0.02
FAILED = "failed"


class Measurement(NamedTuple):
    seconds: float
    peak_memory_kib: int
    min_free_disk_bytes: int


class StepError(Exception):
    """A step's process has failed. The message is its output."""


def select_pair_ids(annotation_csv, pair_count):
    """Return the ids, by split, of `pair_count` evenly spaced training and validation records."""
    records = [line.split(",")[:2] for line in annotation_csv.split()[1:] if ",test," not in line]
    ids_by_split = {"validation": [], "training": []}
    for index in np.linspace(0, len(records) - 1, pair_count).astype(int):
        pair_id, split = records[index]
        ids_by_split[split].append(pair_id)
    return ids_by_split


def add_member(archive, name, content):
    member = tarfile.TarInfo(f"UDC-SIT/{name}")
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def write_archive(path, pair_count, frame_size):
    """Write an archive whose members are in the official order, and return the ids of the validation pairs.

    The ids come from the real annotation file. The frames cycle through 17 enlarged previews.
    """
    annotation_bytes = (get_samples_directory() / "annotation_udc_sit.csv").read_bytes()
    ids_by_split = select_pair_ids(annotation_bytes.decode(), pair_count)
    pairs = [
        {"GT": enlarge_frame(gt, seed=0, size=frame_size), "input": enlarge_frame(lq, seed=1, size=frame_size)}
        for _, gt, lq in load_previews()[::3]
    ]
    with (
        igzip.open(path, "wb", compresslevel=1) as file,
        tarfile.TarFile(fileobj=file, mode="w", copybufsize=2**22) as archive,
    ):
        for split, pair_ids in ids_by_split.items():
            for role in ("GT", "input"):
                for index, pair_id in enumerate(pair_ids):
                    frame = pairs[index % len(pairs)][role]
                    frame[0, 0, :2] = divmod(int(pair_id), 1000)  # Makes every pair unique.
                    buffer = io.BytesIO()
                    np.save(buffer, frame)
                    add_member(archive, f"{split}/{role}/{pair_id}.npy", buffer.getvalue())
        add_member(archive, "annotation_udc_sit.csv", annotation_bytes)
    return ids_by_split["validation"]


@contextmanager
def serve_directory(directory):
    """Serve `directory` on loopback with no delay or bandwidth limit, and yield its URL."""
    command = [sys.executable, Path(__file__).with_name("delayed_server.py"), directory, "0", "inf", "multipart"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def monitor_process(pid, sentinel, directory, start_time):
    """Sample a process's private memory and the free disk space, until the descriptor `sentinel` is ready."""
    peak_memory_kib = 0
    min_free_disk_bytes = shutil.disk_usage(directory).free
    while not wait([sentinel], POLL_INTERVAL_SECONDS):
        with suppress(OSError):  # The process may have just exited.
            peak_memory_kib = max(peak_memory_kib, read_private_memory_kib(pid))
        min_free_disk_bytes = min(min_free_disk_bytes, shutil.disk_usage(directory).free)
    return Measurement(time.perf_counter() - start_time, peak_memory_kib, min_free_disk_bytes)


def measure_command(step, variables, directory):
    """Time a command as a whole process."""
    command = [sys.executable, "-m", "udcsit_builder", *shlex.split(step.arguments.format(**variables))]
    log_path = directory / "stderr.log"
    with (directory / step.stdout_filename).open("w") as stdout, log_path.open("w") as stderr:
        sentinel, child_end = os.pipe()  # It becomes ready when the child exits.
        start_time = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stdout=stdout, stderr=stderr, pass_fds=[child_end]) as process:
            os.close(child_end)
            measurement = monitor_process(process.pid, sentinel, directory, start_time)
            os.close(sentinel)
    if process.returncode:
        raise StepError(log_path.read_text())
    return measurement


def execute_function_step(step, variables, directory, seconds):
    """Run `step` in this process, and store the duration of its statement in the shared value `seconds`."""
    os.chdir(directory)
    with Path("stderr.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    namespace = dict(variables)
    exec(f"{IMPORTS}\n{step.setup}", namespace)
    statement = compile(step.statement, step.name, "exec")
    if step.warms_up:
        exec(statement, namespace)
    start_time = time.perf_counter()
    exec(statement, namespace)
    seconds.value = time.perf_counter() - start_time


def measure_function(step, variables, directory):
    """Time a function in a new process, which is forked from one that has already imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    seconds = context.Value("d", lock=False)
    process = context.Process(target=execute_function_step, args=(step, variables, directory, seconds))
    process.start()
    measurement = monitor_process(process.pid, process.sentinel, directory, time.perf_counter())
    process.join()
    if process.exitcode:
        raise StepError((directory / "stderr.log").read_text())
    return measurement._replace(seconds=seconds.value)


def measure_row(step, root, url, validation_id):
    """Return the measurement of `step`, or FAILED, for each form in which the file that it requires exists."""
    measure = measure_command if isinstance(step, Command) else measure_function
    results = {}
    for form in step.forms:
        directory = root / form
        if not (directory / step.requires).exists():
            print(f"{step.name}, {form}: skipped, since no earlier row wrote {step.requires}", file=sys.stderr)
            continue
        variables = {
            "base": f"{url}/compact" if form == "remote" else ".",
            "form": "--compact" if form == "compact" else "--no-compact",
            "other_form": "--no-compact" if form == "compact" else "--compact",
            "pair_id": validation_id,
        }
        try:
            results[form] = measure(step, variables, directory)
            print(f"{step.name}, {form}: {results[form].seconds:.3f} s", file=sys.stderr)
        except StepError as error:
            results[form] = FAILED
            print(f"{step.name}, {form}: {FAILED}\n{error}", file=sys.stderr)
        for path in (root / "cache", directory / "scratch"):
            shutil.rmtree(path, ignore_errors=True)
    return results


def describe_datasets(root, build_results, initial_free_disk_bytes):
    """Describe the datasets that the first step has built. It must be called before any other step."""
    if FAILED in build_results.values():
        raise SystemExit("the build failed, so no other row can be measured")
    sizes = {form: sum(path.stat().st_size for path in root.glob(f"{form}/udcsit/*/*.arrow")) for form in build_results}
    peak_disk_ratio = (initial_free_disk_bytes - build_results["plain"].min_free_disk_bytes) / sizes["plain"]
    return (
        f"The archive takes {(root / ARCHIVE_NAME).stat().st_size / 1e6:,.0f} MB, the plain dataset "
        f"{sizes['plain'] / 1e6:,.0f} MB and the compact one {sizes['compact'] / 1e6:,.0f} MB. "
        f"The plain build's peak disk usage is {peak_disk_ratio:.2f} times its result."
    )


def format_seconds(result):
    if result is None:
        return ""
    if result == FAILED:
        return FAILED
    if result.seconds < 0.001:
        return "<0.001"
    return f"{result.seconds:.{3 if result.seconds < 0.1 else 2}f}"


def format_table(results_by_step):
    """Format the commands and then the functions. The last column is the largest peak memory of any form."""
    lines = [f"| Seconds | {' | '.join(map(str.title, FORMS))} | Peak MB |", "|---|" + "---:|" * (len(FORMS) + 1)]
    for step, results in sorted(results_by_step.items(), key=lambda item: not isinstance(item[0], Command)):
        durations = [format_seconds(results.get(form)) for form in FORMS]
        peak_memory_kib = max((result.peak_memory_kib for result in results.values() if result != FAILED), default=0)
        lines.append(f"| {step.name} | {' | '.join(durations)} | {peak_memory_kib / 1024:,.0f} |")
    return "\n".join(lines)


def is_step_named(step, names):
    return any(name.casefold() in step.name.replace("`", "").casefold() for name in names)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pair_count", type=int, metavar="PAIRS", help="at least 20")
    parser.add_argument("frame_size", type=int, nargs="*", metavar="HEIGHT WIDTH", help="by default, UDC-SIT's")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="NAME", help="omit every row whose name contains NAME"
    )
    arguments = parser.parse_args()
    if len(arguments.frame_size) not in (0, 2):
        parser.error("pass both HEIGHT and WIDTH, or neither")
    for name in arguments.skip:
        if not any(is_step_named(step, [name]) for step in STEPS):
            parser.error(f"--skip {name}: no row's name contains it")
    return arguments


def main():
    arguments = parse_arguments()
    frame_size = tuple(arguments.frame_size) or FULL_SIZE
    start_time = time.perf_counter()
    results_by_step = {}
    with tempfile.TemporaryDirectory() as directory_name, serve_directory(directory_name) as url:
        root = Path(directory_name)
        os.environ["HF_ASSETS_CACHE"] = str(root / "cache")
        for form in FORMS:
            (root / form).mkdir()
        validation_ids = write_archive(root / ARCHIVE_NAME, arguments.pair_count, frame_size)
        write_archive(root / SMALL_ARCHIVE_NAME, SMALL_PAIR_COUNT, SMALL_FRAME_SIZE)
        initial_free_disk_bytes = shutil.disk_usage(root).free
        for step in STEPS:
            is_skipped = is_step_named(step, arguments.skip)
            if is_skipped and not step.builds_dataset:
                continue
            results = measure_row(step, root, url, validation_ids[0])
            if step is STEPS[0]:
                description = describe_datasets(root, results, initial_free_disk_bytes)
            if results and not is_skipped:
                results_by_step[step] = results
    print(
        f"{arguments.pair_count} simulated pairs of {frame_size[0]}×{frame_size[1]}, of which "
        f"{len(validation_ids)} are in the validation split. {description}\n\n{format_table(results_by_step)}"
    )
    print(f"Finished in {time.perf_counter() - start_time:.0f} s", file=sys.stderr)
    sys.exit(any(FAILED in results.values() for results in results_by_step.values()))


if __name__ == "__main__":
    main()
