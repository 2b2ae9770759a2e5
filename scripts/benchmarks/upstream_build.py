"""Convert full-size pairs with the `datasets` library alone. `bench_build.py` times this script as a whole process.

Usage: python scripts/benchmarks/upstream_build.py SOURCE OUTPUT_DIRECTORY PROCESS_COUNT

It imports nothing from this project, so that its start-up time is that of a user's own script.
"""

import os
import sys
from pathlib import Path

import datasets
import numpy as np

FRAME_SHAPE = (4, 1792, 1280)


def generate_rows(input_paths):
    for path in input_paths:
        frames = {"lq": np.load(path), "gt": np.load(path.parent.parent / "GT" / path.name)}
        columns = {name: frame.transpose(2, 0, 1).astype(np.uint16, "C") for name, frame in frames.items()}
        yield {"id": path.stem, **columns}


def main(source, output_directory, process_count):
    datasets.disable_progress_bars()
    num_proc = process_count if process_count > 1 else None
    frame_feature = datasets.Array3D(FRAME_SHAPE, "uint16")
    ds = datasets.Dataset.from_generator(
        generate_rows,
        features=datasets.Features({"id": datasets.Value("string"), "lq": frame_feature, "gt": frame_feature}),
        gen_kwargs={"input_paths": sorted(source.glob("input/*.npy"))},
        cache_dir=str(output_directory / "cache"),
        writer_batch_size=4,
        num_proc=num_proc,
    )
    ds.save_to_disk(output_directory / "saved", num_proc=num_proc)
    # `udcsit build` flushes its output too. The cache is not flushed.
    for path in (output_directory / "saved").iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
