"""Compare `align(method="paper")` with a naive loop of the paper's Algorithm 1, at full size on one core."""

from functools import partial

import numpy as np

from _bench import FULL_SIZE, load_previews, time_call, time_interleaved, use_one_core
from trials import sample_homography, simulate_displaced_capture
from udcsit_builder import align
from udcsit_builder.alignment.crop import crop_center

MAX_SHIFT = 20
CANDIDATE_COUNT = (2 * MAX_SHIFT + 1) ** 2


def compute_naive_loss(gt, lq, weights):
    """Compute the loss of one candidate shift, which is one iteration of the loop. Terms of weight 0 are skipped."""
    pixel_weight, amplitude_weight, phase_weight = weights
    gt_crop = crop_center(gt, FULL_SIZE)
    lq_crop = crop_center(lq, FULL_SIZE, (1, 1))
    loss = pixel_weight * np.mean((gt_crop - lq_crop) ** 2)
    if amplitude_weight or phase_weight:
        gt_spectrum = np.fft.fft2(gt_crop)
        lq_spectrum = np.fft.fft2(lq_crop)
        if amplitude_weight:
            loss += amplitude_weight * np.abs(np.abs(gt_spectrum) - np.abs(lq_spectrum)).mean()
        if phase_weight:
            loss += phase_weight * np.abs(np.angle(gt_spectrum) - np.angle(lq_spectrum)).mean()
    return loss


def main():
    use_one_core()
    rng = np.random.default_rng(0)
    _, preview_gt, preview_lq = load_previews()[2]
    gt, lq = simulate_displaced_capture(preview_gt, preview_lq, sample_homography(rng), rng)
    normalized_gt = gt / 1023
    normalized_lq = lq / 1023
    for weights in ((1, 0, 0), (1, 1, 0), (1, 0, 1), (1, 1, 1)):
        run_naive_iteration = partial(compute_naive_loss, normalized_gt, normalized_lq, weights)
        naive_duration = time_interleaved({"naive": run_naive_iteration})["naive"]
        search_duration = time_call(align, gt, lq, method="paper", weights=weights, max_shift=MAX_SHIFT, device="cpu")
        candidate_duration = search_duration / CANDIDATE_COUNT
        print(
            f"{weights}: {candidate_duration * 1e3:.2f} ms per candidate, "
            f"naive {naive_duration * 1e3:.0f} ms ({naive_duration / candidate_duration:.0f}×)",
            flush=True,
        )


if __name__ == "__main__":
    main()
