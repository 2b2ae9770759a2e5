"""Measure the CPU time, the peak memory and the value of the built-in LPIPS against torchmetrics, on a simulated pair.

Usage: OMP_NUM_THREADS=1 python scripts/benchmarks/bench_lpips.py [--size 1792 1280]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

from udcsit_datasets import Encoding
from udcsit_datasets.image.visualization import to_rgb
from udcsit_datasets.scoring.backend import NUMPY_BACKEND
from udcsit_datasets.scoring.lpips import Lpips
from udcsit_datasets.scoring.vgg_weights import fetch_vgg16_weights


def load_upstream_lpips(weights_path):
    """Return torchmetrics' LPIPS for sRGB in 0..1, with the VGG-16 weights at `weights_path`."""
    import torch
    import torchvision
    from safetensors import safe_open
    from torchmetrics.functional.image import lpips
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    with torch.device("meta"):
        features = torchvision.models.vgg16().features
    with safe_open(weights_path, "pt") as file:
        state = {name: file.get_tensor(f"features.{name}") for name in features.state_dict()}
    features.load_state_dict(state, assign=True)
    # The linear layers that torchmetrics ships are in a format that torch 2.16 reads only with weights_only=False.
    with (
        mock.patch.object(lpips, "_get_tv_model_features", return_value=features),
        mock.patch.object(torch, "load", partial(torch.load, weights_only=False)),
    ):
        return LearnedPerceptualImagePatchSimilarity("vgg", normalize=True)


def create_builtin_function():
    return partial(Lpips(NUMPY_BACKEND).compute_distance, encoding=Encoding.create_default(4))


def create_upstream_function():
    import torch

    metric = load_upstream_lpips(fetch_vgg16_weights())
    return lambda *frames: metric(*(to_rgb(torch.from_numpy(frame)[None]) for frame in frames)).item()


def measure_function(create_function, size):
    """Return the LPIPS, the CPU seconds, and the process's peak memory in GB."""
    compute_distance = create_function()
    rng = np.random.default_rng(0)
    gt = rng.random((4, *size), np.float32)
    prediction = 0.8 * gt + 0.2 * rng.random(gt.shape, np.float32)
    start = time.process_time()
    distance = compute_distance(prediction, gt)
    return distance, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=[1792, 1280], metavar=("HEIGHT", "WIDTH"))
    args = parser.parse_args()
    for name, create_function in [("built-in", create_builtin_function), ("torchmetrics", create_upstream_function)]:
        with ProcessPoolExecutor(1) as executor:
            distance, seconds, gigabytes = executor.submit(measure_function, create_function, args.size).result()
        print(f"{name:<13} LPIPS {distance:.7f}  {seconds:6.1f} CPU seconds  {gigabytes:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
