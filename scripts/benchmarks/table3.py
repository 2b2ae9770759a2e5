"""Compare the loss weights of the paper's Table 3 with the default aligner, on real previews with known shifts."""

from functools import partial

import numpy as np

from _bench import load_previews
from trials import crop_with_shift
from udcsit_builder import align
from udcsit_builder.concurrency import map_on_threads

MAX_SHIFT = 20
LOSS_WEIGHTS = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (1, 1, 1), (1, 0.1, 0.1)]
ALIGN_OPTIONS = {
    **{str(weights): {"method": "paper", "weights": weights} for weights in LOSS_WEIGHTS},
    "(1, 0, 0), ±0.3°": {"method": "paper", "weights": (1, 0, 0), "max_rotation": 0.3},
    "default": {},
}


def generate_trials(rng):
    """Yield (gt, lq, true shift) for each preview."""
    for _, gt, lq in load_previews():
        true_shift = rng.integers(-MAX_SHIFT, MAX_SHIFT + 1, 2)
        yield *crop_with_shift(gt, lq, true_shift, MAX_SHIFT), true_shift


def measure_error(options, trial):
    """Return the distance in px between the estimated shift and the true one."""
    gt, lq, true_shift = trial
    alignment = align(gt, lq, max_shift=MAX_SHIFT, **options)
    return np.hypot(*(alignment.shift - true_shift))


def main():
    import torch

    torch.set_num_threads(1)
    trials = list(generate_trials(np.random.default_rng(0)))
    for name, options in ALIGN_OPTIONS.items():
        errors = np.array(list(map_on_threads(partial(measure_error, options), trials)))
        print(f"{name:18} within 1 px: {(errors <= 1).mean():4.0%}  worst {errors.max():5.1f} px", flush=True)


if __name__ == "__main__":
    main()
