"""`udcsit demo`, which builds a small dataset from simulated captures."""

import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import MANIFEST_FILENAME, Credit, Manifest
from udcsit_datasets.image.display import add_sensor_noise
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.labels import FLARES

from ..alignment.crop import crop_center
from ..concurrency import map_on_threads
from ..pipeline.execution import ExecutionOptions
from ..pipeline.request import BuildRequest, Invocation
from ..pipeline.run import run_pipeline
from ..pipeline.settings import Settings
from ..pipeline.summary import Summary
from ..pipeline.twins import create_simulator_credit
from ..simulation.display import Display
from ..simulation.scene_generator import CAPTURE_SHAPE, SCENE_ENCODING, SCENE_MARGIN, draw_scene
from ..sources.tables.annotations import encode_official_annotations
from ..storage.workspace import Workspace

CAPTURES_DIRECTORY = "simulated-captures"
_SPLIT_CYCLE = ("validation", "test", "train", "train", "train", "train", "train")
"""A pair's split, indexed by its number modulo the length."""


def build_demo(output: str | Path = "udcsit-demo", *, pair_count: int = 48, progress: bool = False) -> Summary:
    """Simulate captures, and build a dataset from them.

    The captures remain in `output`, under `simulated-captures/`, since overriding a shift or a drop requires them.

    Args:
        output: The dataset's directory. An existing demo dataset there is replaced.
        pair_count: The number of pairs.
        progress: Show progress on stderr.

    Returns:
        A summary of the build.

    Raises:
        UdcsitError: If `output` contains anything other than a demo dataset.
    """
    output_directory = expand_path(output).resolve()
    credit = create_simulator_credit("Simulated demo", "cc0-1.0")
    if _has_pairs_with_other_credits(output_directory, credit):
        raise UdcsitError(f"{output}: the demo would replace the dataset in this directory; pass another -o")
    captures_directory = output_directory / CAPTURES_DIRECTORY
    with Workspace(output_directory).lock_directory():
        shutil.rmtree(captures_directory, ignore_errors=True)
        _write_captures(captures_directory, pair_count)
    request = BuildRequest(
        Invocation("build", [captures_directory]),
        output_directory,
        ExecutionOptions(progress=progress),
        sources=[captures_directory],
        explicit_settings=asdict(Settings()),
        credit=credit,
        replace=True,
    )
    return run_pipeline(request)


def _has_pairs_with_other_credits(directory: Path, credit: Credit) -> bool:
    if not (directory / MANIFEST_FILENAME).exists():
        return False
    return any(origin.credits != [credit] for origin, _ in Manifest.from_directory(directory).count_pairs_by_origin())


def _write_captures(directory: Path, pair_count: int) -> None:
    """Write unaligned pairs to `GT/` and `input/` in `directory`, and their annotation file."""
    records = list(map_on_threads(partial(_write_pair, directory), range(1, pair_count + 1)))
    (directory / "annotations.csv").write_bytes(encode_official_annotations(records))


def _write_pair(directory: Path, pair_number: int) -> dict[str, Any]:
    """Simulate and write one pair, with `pair_number` as its id and seed. Return its id, split and labels."""
    rng = np.random.default_rng(pair_number)
    radiance, labels = draw_scene(pair_number, rng)
    dy, dx = rng.integers(-SCENE_MARGIN, SCENE_MARGIN + 1, 2).tolist()
    display = Display(flares=tuple(flare for flare in FLARES if labels[flare]))
    lq = crop_center(display.degrade_light(radiance, SCENE_ENCODING, rng), CAPTURE_SHAPE, (-dy, -dx))
    gt = add_sensor_noise(crop_center(radiance, CAPTURE_SHAPE), shot_noise=3e-5, read_noise=5e-4, rng=rng)
    for role, frame in (("GT", gt), ("input", lq)):
        (directory / role).mkdir(parents=True, exist_ok=True)
        np.save(directory / role / f"{pair_number}.npy", SCENE_ENCODING.from_linear(frame, np.dtype(np.uint16)))
    return {"id": str(pair_number), "split": _SPLIT_CYCLE[pair_number % len(_SPLIT_CYCLE)], **labels}
