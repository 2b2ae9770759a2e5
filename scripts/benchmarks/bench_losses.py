"""Compare the CPU time of the losses' forward and backward passes with other implementations, on one core."""

import time

import torch
from kornia.losses import charbonnier_loss, ssim_loss
from torch.nn.functional import l1_loss
from torchmetrics.functional.image import structural_similarity_index_measure

from _bench import use_one_core
from udcsit_loaders.losses import CharbonnierLoss, FourierLoss, SSIMLoss

BATCH_SHAPE = (8, 4, 256, 256)
ROUND_COUNT = 5


def compute_full_spectrum_loss(prediction, gt, components):
    """Return the Fourier loss as the published models compute it, from the full complex spectra."""
    spectrum = torch.fft.fft2(prediction)
    gt_spectrum = torch.fft.fft2(gt)
    return sum(l1_loss(component(spectrum), component(gt_spectrum)) for component in components)


COMPARISONS = {
    "Charbonnier": {
        "udcsit": CharbonnierLoss(),
        "kornia": lambda prediction, gt: charbonnier_loss(prediction, gt, "mean"),
    },
    "Fourier amplitude": {
        "udcsit": FourierLoss(phase=0),
        "fft2": lambda prediction, gt: compute_full_spectrum_loss(prediction, gt, [torch.abs]),
    },
    "Fourier amplitude and phase": {
        "udcsit": FourierLoss(),
        "fft2": lambda prediction, gt: compute_full_spectrum_loss(prediction, gt, [torch.abs, torch.angle]),
    },
    "SSIM": {
        "udcsit": SSIMLoss(),
        "kornia": lambda prediction, gt: ssim_loss(prediction, gt, 11, padding="valid"),
        "torchmetrics": lambda prediction, gt: structural_similarity_index_measure(prediction, gt, data_range=1.0),
    },
}


def measure_cpu_time(loss, prediction, gt):
    start = time.process_time()
    torch.autograd.grad(loss(prediction, gt), prediction)
    return time.process_time() - start


def main():
    use_one_core()
    gt = torch.rand(BATCH_SHAPE)
    prediction = (gt + 0.05 * torch.randn(BATCH_SHAPE)).requires_grad_()
    for title, losses in COMPARISONS.items():
        rounds = [[measure_cpu_time(loss, prediction, gt) for loss in losses.values()] for _ in range(ROUND_COUNT)]
        durations = torch.tensor(rounds).median(0).values.tolist()
        entries = [
            f"{name} {duration * 1e3:.0f} ms ({duration / durations[0]:.1f}×)"
            for name, duration in zip(losses, durations, strict=True)
        ]
        print(f"{title}:", ", ".join(entries))


if __name__ == "__main__":
    main()
