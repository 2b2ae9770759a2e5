"""Measure time and peak memory with 2,340 and 23,400 small simulated pairs. Each step runs in its own process."""

import tempfile
from pathlib import Path

import numpy as np

from _bench import PythonStep, measure_step, write_pairs

PAIR_COUNTS = (2340, 23400)
LOAD_STATEMENT = "ds = udcsit_datasets.load_dataset('udcsit')"
STEPS: dict[str, str | PythonStep] = {
    "build": "udcsit build source --align none",
    "build, no change": "udcsit build source --align none",
    "open": PythonStep("import datasets, udcsit_datasets", LOAD_STATEMENT),
    "first batch": PythonStep(
        "import datasets, udcsit_datasets, udcsit_loaders",
        f"{LOAD_STATEMENT}; next(iter(udcsit_loaders.patch_loader(ds['train'], size=32, focus='flare')))",
    ),
    "publish": "udcsit publish udcsit ./lab --tag v1",
    "diff": "udcsit diff udcsit lab@v1",
    "report": "udcsit report udcsit",
}


def generate_pairs(pair_count):
    """Yield (id, gt, lq) with 64×64 frames. Each input has flare in its top left corner."""
    rng = np.random.default_rng(0)
    for pair_id in range(pair_count):
        gt = rng.integers(100, 500, (1, 16, 16), np.uint16).repeat(4, 0).repeat(4, 1).repeat(4, 2)
        lq = gt // 2
        lq[:, :20, :20] += 400
        yield pair_id, gt, lq


def main():
    for pair_count in PAIR_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_pairs(Path(directory, "source"), generate_pairs(pair_count))
            print(f"{pair_count} pairs of 64×64")
            for name, step in STEPS.items():
                measure_step(name, step, Path(directory))


if __name__ == "__main__":
    main()
