"""Generators of files in the layouts of other datasets. None of the real downloads was available."""

import numpy as np
from PIL import Image

from .pairs import generate_scene, save_frame

_RGB_PLANE_INDICES = [1, 0, 2]


def generate_hdr_scene(seed, size=(48, 48)):
    """Return a (3, H, W) float32 frame with a 3×3 light source far above the white level."""
    frame = (generate_scene(seed, size)[_RGB_PLANE_INDICES] / 700).astype(np.float32)
    frame[:, 10:13, 20:23] = 500
    return frame


def make_feng_s(directory, train_scene_count=5, crops_per_scene=4, size=(48, 48)):
    """Write a small version of the Feng-S download, and return its GT frames by id and its PSFs by number."""
    frames = {}
    for split, scene_numbers in (("train", range(train_scene_count)), ("test", range(90, 92))):
        for scene_number in scene_numbers:
            for crop_index in range(crops_per_scene):
                pair_id = f"old_hall_{scene_number}_8k_fov90_theta{60 * crop_index}_phi0_c"
                frames[pair_id] = generate_hdr_scene(scene_number * 100 + crop_index, size)
                save_frame(directory / "synthetic_data" / "GT" / split / f"{pair_id}.npy", frames[pair_id])

    rng = np.random.default_rng(0)
    psfs = {}
    for psf_number in (1, 5):
        psf = (rng.random((3, *size)) * 0.3 / np.prod(size)).astype(np.float32)
        psf[:, size[0] // 2, size[1] // 2] = 0.9
        save_frame(directory / "PSF" / "ZTE_new" / f"ZTE_new_psf_{psf_number}.npy", psf)
        psfs[psf_number] = psf
    return frames, psfs


def save_png(path, seed, size=(48, 64), gain=1.0):
    """Save a generated scene as an 8-bit RGB PNG, and return its (3, H, W) pixels."""
    pixels = (generate_scene(seed, size)[_RGB_PLANE_INDICES] / 4 * gain).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.transpose(1, 2, 0)).save(path)
    return pixels
