"""Draw docs/demo.jpg from the demo dataset.

Usage: python scripts/readme_image.py udcsit-demo
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from udcsit_datasets import filter_pairs, load_dataset, preview
from udcsit_loaders import patch_loader
from udcsit_loaders.transforms import to_rgb

PATCH_SIZE = 80
FLARE_COLORS = {"glare": "orange", "shimmer": "magenta", "streak": "cyan"}


def render_patch_row(ds, flare_type):
    """Return two RGB patches that are focused on `flare_type`, side by side, each with a 1 px white border."""
    batch = next(iter(patch_loader(ds, size=PATCH_SIZE, num_samples=2, focus=flare_type)))
    patches = to_rgb(batch["lq"]).permute(0, 2, 3, 1)
    return np.hstack(np.pad(patches, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1))


def main(dataset_directory):
    train_split = load_dataset(dataset_directory, split="train")
    ds = filter_pairs(train_split, time_of_day="night", **dict.fromkeys(FLARE_COLORS, True)).select([0])
    row = ds[0]
    images = {
        "GT (simulated)": preview(row, "gt"),
        "input (simulated)": preview(row, "lq"),
        "glare, shimmer and streak": preview(row, "lq", maps=True),
        "patches": np.vstack([render_patch_row(ds, flare_type) for flare_type in FLARE_COLORS]),
    }

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    panels = figure.subplots(1, len(images))
    for axes, (title, image) in zip(panels, images.items(), strict=True):
        axes.imshow(image)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    for index, (flare_type, color) in enumerate(FLARE_COLORS.items()):
        y = index * (PATCH_SIZE + 2) + 9
        panels[-1].text(3, y, f'focus="{flare_type}"', color=color, fontsize=9, backgroundcolor="black")
    figure.savefig("docs/demo.jpg", dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
