"""Compare SSIM on a full frame, and Feng-S's convolution, with scikit-image, torchmetrics and SciPy on one core."""

import numpy as np
import torch
from scipy.signal import fftconvolve
from skimage.metrics import structural_similarity
from torchmetrics.functional.image import structural_similarity_index_measure

from _bench import enlarge_frame, load_previews, time_interleaved, use_one_core
from udcsit_datasets import metrics
from udcsit_datasets.image.filters import Convolver


def compare_implementations(title, implementations):
    """Print each implementation's median duration, and its ratio to that of the one named "udcsit"."""
    durations = time_interleaved(implementations)
    entries = [
        f"{name} {duration * 1e3:.0f} ms ({duration / durations['udcsit']:.1f}×)"
        for name, duration in durations.items()
    ]
    print(f"{title}:", ", ".join(entries))


def benchmark_ssim():
    _, *preview_frames = load_previews()[2]
    gt, lq = (enlarge_frame(planes, seed=0).transpose(2, 0, 1).copy() / 1023 for planes in preview_frames)
    lq_batch = torch.from_numpy(lq)[None]
    gt_batch = torch.from_numpy(gt)[None]
    skimage_options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0, "data_range": 1}
    implementations = {
        "udcsit": lambda: metrics.ssim(lq, gt),
        "scikit-image": lambda: structural_similarity(lq, gt, **skimage_options),
        "torchmetrics": lambda: structural_similarity_index_measure(lq_batch, gt_batch, data_range=1.0),
    }
    compare_implementations("SSIM", implementations)


def benchmark_convolution():
    scene, psf = np.random.default_rng(0).random((2, 3, 800, 800), np.float32)
    convolver = Convolver(psf, (800, 800))
    implementations = {
        "udcsit": lambda: convolver(scene),
        "fftconvolve": lambda: list(map(fftconvolve, scene, psf, strict=True)),
    }
    compare_implementations("convolution", implementations)


def main():
    use_one_core()
    benchmark_ssim()
    benchmark_convolution()


if __name__ == "__main__":
    main()
