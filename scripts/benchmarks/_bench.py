"""Shared benchmark utilities: sample data, generated sources, and measurements of time and memory."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trials import read_previews
from udcsit_datasets.image.filters import resize_plane

FULL_SIZE = (1792, 1280)


class PythonStep(NamedTuple):
    """Python code for `measure_step`. Only `statement` is timed."""

    setup: str
    statement: str


def get_samples_directory() -> Path:
    if "UDCSIT_SAMPLES" not in os.environ:
        raise SystemExit("set UDCSIT_SAMPLES to a directory that contains previews/validation/{GT,input}/<id>.png")
    return Path(os.environ["UDCSIT_SAMPLES"])


def load_previews() -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return (id, gt, lq) for each real preview."""
    return list(read_previews(get_samples_directory() / "previews" / "validation"))


def enlarge_frame(planes: np.ndarray, seed: int, size: tuple[int, int] = FULL_SIZE) -> np.ndarray:
    """Resize a preview and add simulated noise. Like an official file, the result is (H, W, 4) integers as float32."""
    frame = np.stack([resize_plane(plane.astype(np.float32), size) for plane in planes], axis=-1)
    noise = 3 * np.random.default_rng(seed).standard_normal(frame.shape, np.float32)
    return np.rint(frame + noise).clip(0, 1023)


def write_pairs(directory: Path, pairs: Iterable[tuple], size: tuple[int, int] | None = None) -> Path:
    """Save each (id, gt, lq) under `GT/` and `input/`, enlarged to `size` unless it is None. Return `directory`."""
    for index, (pair_id, gt, lq) in enumerate(pairs):
        for role, planes, seed in (("GT", gt, 2 * index), ("input", lq, 2 * index + 1)):
            (directory / role).mkdir(parents=True, exist_ok=True)
            np.save(directory / role / f"{pair_id}.npy", enlarge_frame(planes, seed, size) if size else planes)
    return directory


def write_real_noise_pairs(directory: Path, pair_count: int) -> Path:
    """Save full-size pairs with real sensor noise in the official layout, and return `directory`.

    Each frame is a crop of a sample CRW file, padded by mirroring. It is both the GT and the input.
    """
    import rawpy

    raw_paths = sorted(get_samples_directory().glob("raw/*.CRW"))
    mosaics = [rawpy.imread(str(path)).raw_image_visible.copy() for path in raw_paths]
    for index in range(pair_count):
        mosaic = mosaics[index % len(mosaics)][2 * index :, 2 * index :]
        planes = np.stack([mosaic[y::2, x::2][:700, :1000] for y, x in ((0, 1), (0, 0), (1, 1), (1, 0))], axis=-1)
        frame = np.pad(planes, [(0, FULL_SIZE[0] - 700), (0, FULL_SIZE[1] - 1000), (0, 0)], "symmetric")
        for role in ("GT", "input"):
            (directory / role).mkdir(parents=True, exist_ok=True)
            np.save(directory / role / f"{index + 1}.npy", frame.astype(np.float32))
    return directory


def build_preview_dataset(directory: Path) -> Path:
    """Build the previews with their real labels into `directory / "real"`, and return that path."""
    from udcsit_builder import build

    source = write_pairs(directory / "source", load_previews())
    annotation_file = get_samples_directory() / "annotation_udc_sit.csv"
    return build(source, directory / "real", annotations=annotation_file, align="none").output


def build_preview_fold(directory: Path, fold: int, fold_count: int) -> Path:
    """Build the previews with every `fold_count`-th scene in the validation split, and the others in training."""
    from udcsit_builder import build
    from udcsit_builder.commands.scenes import find_scenes
    from udcsit_datasets.io.revisions import open_revision

    previews = directory / "real"
    output = directory / f"fold-{fold}"
    if not previews.exists():
        build_preview_dataset(directory)
    if not output.exists():
        grouping = find_scenes(open_revision(previews))
        validation_scenes = list(dict.fromkeys(grouping.scenes))[fold::fold_count]
        lines = ["Filename,Dataset,Scene"]
        for pair_id, scene in zip(grouping.ids, grouping.scenes, strict=True):
            lines.append(f"{pair_id},{'validation' if scene in validation_scenes else 'training'},{scene}")
        annotation_file = directory / f"fold-{fold}.csv"
        annotation_file.write_text("\n".join(lines))
        build(previews, output, annotations=annotation_file)
    return output


def use_one_core() -> None:
    import cv2
    import torch

    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def time_call(function: Callable, *args, **kwargs) -> float:
    """Return the duration of one call, in seconds."""
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def time_interleaved(functions: Mapping[str, Callable], round_count: int = 5) -> dict[str, float]:
    """Return each function's median duration. The calls alternate, so that all run under the same machine load."""
    rounds = [{name: time_call(function) for name, function in functions.items()} for _ in range(round_count)]
    return {name: statistics.median(durations[name] for durations in rounds) for name in functions}


def read_private_memory_kib(pid: int) -> int:
    """Return the anonymous resident memory of a process, or 0 if it is a zombie.

    Mapped files are not counted, since the kernel can evict their pages at any time.
    """
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) if match else 0


def measure_step(name: str, step: str | PythonStep, working_directory: Path) -> int:
    """Run a `udcsit` command line or Python code in a subprocess, and print its duration and peak private memory.

    Returns:
        The minimum free disk space during the step, in bytes.
    """
    if isinstance(step, PythonStep):
        code = (
            f"import time; {step.setup}; start = time.perf_counter(); {step.statement}; "
            "print(time.perf_counter() - start)"
        )
        command = [sys.executable, "-c", code]
    else:
        command = [sys.executable, "-m", "udcsit_builder", *step.split()[1:]]
    peak_memory_kib = 0
    min_free_bytes = shutil.disk_usage(working_directory).free
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=working_directory, stdout=log, stderr=log)
        while process.poll() is None:
            peak_memory_kib = max(peak_memory_kib, read_private_memory_kib(process.pid))
            min_free_bytes = min(min_free_bytes, shutil.disk_usage(working_directory).free)
            time.sleep(0.02)
        duration = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            raise SystemExit(f"{name} failed: {log.read()}")
        if isinstance(step, PythonStep):
            duration = float(log.read().split()[-1])
    print(f"  {name:28} {duration:8.2f} s {peak_memory_kib / 1024:6.0f} MB", flush=True)
    return min_free_bytes
