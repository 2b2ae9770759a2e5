"""Simulated `Scores`, for tests that need many runs and no frames."""

import json

import numpy as np

from udcsit_datasets import Scores
from udcsit_datasets.io.markup import to_strict_json
from udcsit_datasets.labels import LABELS


def make_scores(psnr, model="model", metrics=None, **fields):
    """Return one model's scores. SSIM is `psnr` / 40, and the odd rows are labelled Night."""
    psnr = np.asarray(psnr, float)
    labels = {label: np.full(len(psnr), -1) for label in LABELS}
    labels["time_of_day"] = 1 + np.arange(len(psnr)) % 2
    values = {"psnr": psnr, "ssim": np.minimum(psnr / 40, 1), **(metrics or {})}
    defaults = {
        "ids": [str(row) for row in range(len(psnr))],
        "labels": labels,
        "scenes": [None] * len(psnr),
        "per_pair": {model: {metric: np.asarray(column, float) for metric, column in values.items()}},
        "protocol": "default",
        "revision": "0123456789ab",
        "split": "validation",
    }
    return Scores(**defaults | fields)


def save_scores(path, scores, **items):
    """Write `scores` as JSON and return `path`. `items` replace top-level items, and None removes one."""
    content = json.loads(scores.to_json()) | items
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(to_strict_json({key: value for key, value in content.items() if items.get(key, True) is not None}))
    return path
