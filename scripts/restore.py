"""Restore one raw file or image with a checkpoint from train.py, and write it in colour at full resolution.

    python scripts/restore.py runs/udcsit.pt photo.dng -o restored.png

For a checkpoint of a custom network, pass the same --model as to train.py. A file that only the checkpoint names is
never executed.
"""

import argparse
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from train import create_model
from udcsit_builder import read_frame
from udcsit_datasets import Encoding, UdcsitError, render
from udcsit_loaders import Predictor
from udcsit_loaders.checkpoints import load_weights
from udcsit_loaders.transforms import inverse_reinhard, reinhard

DISPLAY_GAMMA = 2.2
BAYER_PLANE_COUNT = 4
JPEG_SUFFIXES = (".jpg", ".jpeg")
OUTPUT_SUFFIXES = (".png", ".tif", ".tiff", *JPEG_SUFFIXES)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("photo", type=Path, help="a raw file, or a PNG, TIFF, JPEG or .npy file")
    parser.add_argument("-o", "--output", type=Path, help="by default, <photo>-restored.png in the current directory")
    parser.add_argument("--model", metavar="FILE:FACTORY", help="the function that returns a custom network")
    parser.add_argument("--tile", type=int, help="the tile size; by default the one given to train.py, or else 1024")
    parser.add_argument("--self-ensemble", action="store_true", help="average over the eight flips and rotations")
    parser.add_argument("--keep-exposure", action="store_true", help="do not brighten a raw file as LibRaw does")
    encoding = parser.add_argument_group("for files without encoding metadata, as in udcsit build")
    encoding.add_argument("--white-level", type=float)
    encoding.add_argument("--black-level", type=float, nargs="+")
    encoding.add_argument("--planes")
    return parser.parse_args()


def load_predictor(args):
    """Return the checkpoint's model as a `Predictor`, and the encoding of its training data."""
    try:
        state = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        training_encoding = Encoding(**state["encoding"])
    except KeyError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError:
        raise UdcsitError(
            f"{args.checkpoint}: not a checkpoint of train.py, or one without the encoding of its training data. "
            "Run such weights with `Predictor`, as in docs/models.md"
        ) from None
    if state["factory"] and not args.model:
        raise UdcsitError(
            f"{args.checkpoint}: it contains a custom network, so pass --model FILE:FACTORY with a file that you "
            f"trust. It was trained with {state['factory']!r}"
        )
    model = create_model(args.model, len(training_encoding.black_level), state["conditioned"])
    load_weights(model, state["model"], args.checkpoint)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    predictor_options = state["running"] | {"tile": args.tile or state["running"]["tile"] or 1024}
    predictor_options["self_ensemble"] = args.self_ensemble
    return Predictor(model, bayer_cell=training_encoding.bayer_cell, **predictor_options), training_encoding


def convert_channels(linear, encoding, training_encoding):
    """Convert a linear (C, H, W) frame to the channels of the training data, and return it with its new encoding.

    Bayer planes are rendered for an RGB or grayscale model. For a raw model, an image becomes the planes that the
    model's sensor would record.
    """
    channel_count = len(training_encoding.black_level)
    if len(linear) == channel_count:
        return linear, encoding
    if len(linear) == BAYER_PLANE_COUNT:
        rgb = render(linear, encoding).transpose(2, 0, 1)
        linear = (rgb / np.float32(255)) ** DISPLAY_GAMMA
    if channel_count == 1:
        return linear.mean(axis=0, keepdims=True), Encoding.create_default(1)
    if channel_count != BAYER_PLANE_COUNT:
        return np.broadcast_to(linear, (3, *linear.shape[1:])), Encoding.create_default(channel_count)
    # Each pixel becomes one 2×2 Bayer cell, so that no colour has to be interpolated.
    gains = np.float32(training_encoding.white_balance)[:, None, None] / min(training_encoding.white_balance)
    planes = (linear / gains)[[1, 0, 2, 1]]  # green, red, blue, green
    return planes, replace(training_encoding, orientation=1, colour_matrix=())


def restore_frame(predictor, training_encoding, pixels, encoding, like_libraw):
    """Run the model on (C, H, W) `pixels`, and return the result as an 8-bit (H, W, 3) image."""
    linear, output_encoding = convert_channels(encoding.to_linear(pixels), encoding, training_encoding)
    is_hdr = training_encoding.tone_map == "reinhard"
    exponent = training_encoding.gamma / DISPLAY_GAMMA
    model_input = reinhard(linear) if is_hdr else linear**exponent
    output = predictor(model_input, bayer_cell=output_encoding.bayer_cell, progress=True).numpy()
    if not np.isfinite(output).all():
        raise UdcsitError("the model's output contains NaN or infinite values")
    restored = inverse_reinhard(output.clip(0, 0.999)) if is_hdr else output.clip(0, 1) ** (1 / exponent)
    if len(restored) == BAYER_PLANE_COUNT and len(pixels) != BAYER_PLANE_COUNT:
        # Convert each Bayer cell back to one RGB pixel.
        first_green, red, blue, second_green = restored
        restored = np.stack([red, (first_green + second_green) / 2, blue])
        output_encoding = replace(Encoding.create_default(3), white_balance=training_encoding.white_balance)
    return render(restored, replace(output_encoding, gamma=DISPLAY_GAMMA), like_libraw=like_libraw)


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"quality": 95} if path.suffix.lower() in JPEG_SUFFIXES else {}
    Image.fromarray(image).save(path, compress_level=1, **options)


def main(args):
    output_path = args.output or Path(f"{args.photo.stem}-restored.png")
    if output_path.suffix.lower() not in OUTPUT_SUFFIXES or output_path.resolve() == args.photo.resolve():
        raise UdcsitError(f"--output {output_path}: expected a PNG, JPEG or TIFF file other than the photo")
    pixels, encoding = read_frame(
        args.photo, white_level=args.white_level, black_level=args.black_level, planes=args.planes
    )
    predictor, training_encoding = load_predictor(args)
    image = restore_frame(predictor, training_encoding, pixels, encoding, like_libraw=not args.keep_exposure)
    save_image(image, output_path)
    height, width = image.shape[:2]
    print(f"Wrote {output_path}, {width}×{height}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (UdcsitError, OSError) as error:
        sys.exit(f"error: {error}")
