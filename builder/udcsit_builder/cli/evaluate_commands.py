"""The commands that evaluate predictions: `evaluate` for a table of scores, and `figure` for a visual comparison."""

import io
import re
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from .options import DatasetArgument, JsonOption, parse_figure_format
from .output import validate_output_file, write_output_file
from .score_output import FormatOption, OutputFileOption, ScoreOutput, split_names

_TRUETYPE_FONT_TYPE = 42
"""Publishers reject PDFs with Type 3 fonts, which are Matplotlib's default."""

PredictionsOption = Annotated[
    list[Path] | None,
    Option(
        metavar="DIRECTORY",
        help="A directory of <id>.npy, .png or .tif files. Repeat the option to compare models with the first.",
    ),
]
ProtocolOption = Annotated[
    str,
    Option(
        metavar="NAME",
        help="A paper's scoring protocol: default, discnet, udc-unet, uformer, ecfnet, srgan, sfim or alignformer.",
    ),
]
ScaleOption = Annotated[
    str,
    Option(metavar="unit|codes", help="The predictions' range: unit for 0..1, or codes for the dataset's raw values."),
]


def run_evaluate(
    dataset: DatasetArgument = "udcsit",
    split: Annotated[str, Option(metavar="NAME", help="The split to score.")] = "validation",
    predictions: PredictionsOption = None,
    protocol: ProtocolOption = "default",
    scale: ScaleOption = "unit",
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric", metavar="NAME", help="A metric besides PSNR and SSIM: lpips. Its first use downloads 553 MB."
        ),
    ] = None,
    output_format: FormatOption = None,
    output: OutputFileOption = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write each pair's scores to this CSV file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Score predictions, overall and by label.

    The result corresponds to the paper's Tables 4 and C.1. Without --predictions, the inputs are scored.
    """
    from udcsit_datasets.io.revisions import open_revision

    from ..commands.evaluate import score_predictions

    score_output = ScoreOutput.from_options(output_format, as_json, output)
    if csv:
        validate_output_file(csv)
    # The function validates these strings, which its signature types as literals.
    options: dict[str, Any] = {"protocol": protocol, "scale": scale, "metrics": split_names(metrics)}
    scores = score_predictions(open_revision(dataset), split, predictions or [], **options, progress=True)
    score_output.write_result(scores)
    if csv:
        write_output_file(csv, scores.to_csv())


def run_figure(
    ids: Annotated[
        list[str], Option("--id", metavar="ID", help="The id of the pair to show. Repeat the option for more rows.")
    ],
    dataset: DatasetArgument = "udcsit",
    predictions: PredictionsOption = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The figure, as .png, .pdf or .svg.")] = Path(
        "figure.png"
    ),
    zoom: Annotated[
        str,
        Option(
            metavar="REGION",
            help="The region of the inset: flare, glare, shimmer, streak, none, or X,Y,SIDE in the frame's pixels.",
        ),
    ] = "flare",
    split: Annotated[
        str | None, Option(metavar="NAME", help="The pair's split, if its id occurs in several splits.")
    ] = None,
    protocol: ProtocolOption = "default",
    scale: ScaleOption = "unit",
) -> None:
    """Draw the input, each prediction and the GT side by side."""
    import matplotlib

    from ..commands.figure import figure

    file_format = parse_figure_format(output)
    # The function validates these values, which its signature types as literals.
    options: dict[str, Any] = {"zoom": _parse_zoom(zoom), "split": split, "protocol": protocol, "scale": scale}
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE_FONT_TYPE}):
        comparison_figure = figure(dataset, ids, predictions or [], **options)
        comparison_figure.savefig(buffer, format=file_format)
    write_output_file(output, buffer.getvalue())
    print(f"Wrote {output}")


def _parse_zoom(text: str) -> tuple[int, ...] | str:
    """Convert "X,Y,SIDE" to three integers, and a keyword to lower case."""
    if text.isalpha():
        return text.lower()
    match = re.fullmatch(r"([0-9]+)[, ]+([0-9]+)[, ]+([0-9]+)", text.strip())
    if not match:
        raise BadParameter(
            f"{text!r} must be a flare type, none, or X,Y,SIDE, such as 600,200,256", param_hint="--zoom"
        )
    return tuple(map(int, match.groups()))
