"""The command that fits a display to a dataset: `calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .options import DatasetArgument, JsonOption
from .output import print_json, print_table

_PREDICTION_NAMES = {
    "gt": "the GT itself",
    "default_display": "the default display",
    "calibrated": "the calibrated display",
    "fitted_lamps": "the same, with each pair's lamps fitted",
}


def run_calibrate(
    dataset: DatasetArgument = "udcsit",
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The display, as .npz. Its figure is written beside it.")
    ] = Path("display.npz"),
    split: Annotated[str, Option(metavar="NAME", help="The split to read. No other is read.")] = "train",
    limit: Annotated[int, Option(metavar="N", help="The number of evenly spaced pairs to use.")] = 100,
    steps: Annotated[
        int | None, Option(metavar="N", help="The optimization steps. By default 7.5 per pair, and at least 300.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The random seed for the order of the pairs.")] = 0,
    device: Annotated[
        str | None, Option(metavar="NAME", help="The torch device. By default, a GPU if there is one.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit the display's PSF, shading and noise to a dataset's pairs."""
    from ..commands.calibrate import calibrate, summarize_calibration

    calibration = calibrate(
        dataset, output, split=split, limit=limit, steps=steps, seed=seed, device=device, progress=True
    )
    summary = summarize_calibration(calibration)
    if as_json:
        print_json(summary)
        return
    print(*_format_summary(summary), sep="\n  ")
    print()
    header = [f"Prediction of {len(calibration.held_out_ids)} held-out inputs", "PSNR"]
    print_table([header, *([_PREDICTION_NAMES[name], f"{psnr:.2f}"] for name, psnr in calibration.psnr.items())])
    print(f"\nWrote {calibration.output} and {calibration.figure}")


def _format_summary(summary: dict[str, Any]) -> list[str]:
    noise = "the inputs show none to measure, so none will be simulated. Downscaled or denoised frames have none"
    if summary["shot_noise"] is not None:
        noise = f"shot {summary['shot_noise']:.3g}, read {summary['read_noise']:.3g}"
    return [
        f"Fitted a display to {len(summary['fitted_ids'])} pairs",
        f"PSF: {summary['core_light']:.0%} of the light is in its core, {summary['tail_light']:.0%} in its tail, "
        f"and {summary['veil_light']:.0%} in a uniform veil; curvature {summary['curvature']:.2f}",
        f"shading: the gain falls to {summary['min_shading']:.2f} of its peak",
        f"gain: {summary['gain']:.2f} at the center, varying by a factor of {summary['gain_spread']:.2f}",
        f"lamps: {summary['lamp_energy']:.3g} times white, varying by a factor of {summary['lamp_spread']:.2f}",
        f"noise: {noise}",
    ]
