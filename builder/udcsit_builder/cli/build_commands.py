"""The commands that build a dataset: `demo`, `build` and `simulate`.

An option of `build` or `simulate` is passed by name to the Python function of the same name, unless it is in
`CLI_ONLY_OPTIONS`. To add one, declare it in both signatures.
"""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

from ..alignment.defaults import DEFAULT_MAX_SHIFT
from .options import SPLIT_HELP, WHERE_HELP, JsonOption, OutputOption, parse_where
from .output import print_json, show_log_records

if TYPE_CHECKING:
    from udcsit_datasets.format.manifest import Credit

    from ..pipeline.summary import Summary

CLI_ONLY_OPTIONS = frozenset({"as_json", "verbose", "authors", "license"})
"""The options that the Python functions lack. `authors` and `license` become `credit`."""
_MAX_LISTED_PAIRS = 10

ReplaceOption = Annotated[
    bool, Option("--replace", help="Allow removing pairs, or discarding pixels that the sources cannot reproduce.")
]
MendOption = Annotated[
    bool,
    Option(
        "--mend",
        help="Repair the output dataset: keep its pairs and labels, and read from the sources only the frames that "
        "those pairs need.",
    ),
]
WorkersOption = Annotated[
    int | None, Option(metavar="N", help="The number of threads or processes. By default, one per core.", min=1)
]
VerboseOption = Annotated[bool, Option("--verbose", help="Log the stages of the build on stderr.")]

_TableOption = partial(Option, rich_help_panel="Annotation files and pair lists")
_SubsetOption = partial(Option, rich_help_panel="Selecting a subset")
_AlignmentOption = partial(Option, rich_help_panel="Aligning and cropping")
_ReaderOption = partial(Option, rich_help_panel="Reading the files")
_CreditOption = partial(Option, rich_help_panel="Credit")


def run_demo(output: OutputOption = Path("udcsit-demo"), verbose: VerboseOption = False) -> None:
    """Build a small simulated dataset, with no download."""
    from ..commands.demo import build_demo

    with show_log_records(verbose):
        summary = build_demo(output, progress=True)
    _print_summary(summary)
    quoted_output = shlex.quote(str(output))
    print(
        "\nThese pairs are simulated. Try next:",
        f"  udcsit info {quoted_output}",
        f"  udcsit report {quoted_output} -o report.html",
        f"  udcsit evaluate {quoted_output} --split validation",
        "and in Python:",
        "  from udcsit_datasets import load_dataset",
        f"  ds = load_dataset({str(output)!r})",
        sep="\n",
    )


def run_build(
    context: Context,
    sources: Annotated[list[str], Argument(help="Directories, archives or their slices, pair lists, or datasets.")],
    output: OutputOption = Path("udcsit"),
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")] = False,
    replace: ReplaceOption = False,
    mend: MendOption = False,
    compact: Annotated[
        bool | None,
        Option("--compact/--no-compact", help="Compress the frames losslessly, to about a third of their size."),
    ] = None,
    annotations: Annotated[
        Path | None,
        _TableOption(
            metavar="FILE", help="An annotation file (CSV or xlsx) of labels, splits, scenes, drops or shifts."
        ),
    ] = None,
    overrides: Annotated[
        Path | None, _TableOption(metavar="FILE", help="A second annotation file, for further overrides.")
    ] = None,
    pairs: Annotated[
        list[Path] | None,
        _TableOption(metavar="FILE", help="A pair list: a table that names each pair's files in columns GT and input."),
    ] = None,
    split: Annotated[str | None, _SubsetOption(metavar="NAME", help=SPLIT_HELP)] = None,
    where: Annotated[list[str] | None, _SubsetOption(metavar="LABEL=VALUE", help=WHERE_HELP)] = None,
    limit: Annotated[
        int | None, _SubsetOption(metavar="N", help="Sample this many pairs, stratified by split and label.", min=1)
    ] = None,
    seed: Annotated[int, _SubsetOption(metavar="N", help="The random seed for --limit.", min=0)] = 0,
    align: Annotated[
        str | None,
        _AlignmentOption(
            metavar="auto|none|dft|paper", help="The alignment method. auto does not crop frames that need no shift."
        ),
    ] = None,
    crop: Annotated[
        str | None, _AlignmentOption(metavar="HxW|auto", help="The height and width of the stored frames.")
    ] = None,
    max_shift: Annotated[
        int | None,
        _AlignmentOption(metavar="PX", help=f"The maximum accepted shift, in px; {DEFAULT_MAX_SHIFT} by default."),
    ] = None,
    warp: Annotated[
        str | None,
        _AlignmentOption(
            metavar="none|rigid|homography",
            help="Resample the GT to correct rotation (rigid), or tilt too (homography).",
        ),
    ] = None,
    weights: Annotated[
        tuple[float, float, float] | None,
        _AlignmentOption(
            metavar="N N N", help="The weights of the pixel, Fourier amplitude and phase distances in --align paper."
        ),
    ] = None,
    max_rotation: Annotated[
        float | None,
        _AlignmentOption(metavar="DEGREES", help="The maximum rotation that --align paper --warp rigid searches."),
    ] = None,
    white_level: Annotated[str | None, _ReaderOption(metavar="N|auto", help="The sensor's maximum raw value.")] = None,
    black_level: Annotated[
        str | None, _ReaderOption(metavar="N[,N,N,N]|auto", help="The raw value of black, for all planes or per plane.")
    ] = None,
    planes: Annotated[
        str | None,
        _ReaderOption(
            metavar="RGGB|auto", help="The colors of an array's or a TIFF's four planes, in order; GRBG by default."
        ),
    ] = None,
    dtype: Annotated[
        str | None, _ReaderOption(metavar="uint16|float32", help="The dtype in which .npy values are stored.")
    ] = None,
    psf: Annotated[
        int | None,
        _ReaderOption(metavar="N", help="Which of Feng-S's nine point spread functions to use; 5 by default."),
    ] = None,
    check_roles: Annotated[bool, _ReaderOption(help="Fail if the GT and the input appear to be swapped.")] = True,
    authors: Annotated[
        str | None, _CreditOption(metavar="TEXT", help="The authors of the sources' pairs, for the dataset card.")
    ] = None,
    license: Annotated[
        str | None, _CreditOption(metavar="TERMS", help="The licence of the sources' pairs, such as cc-by-4.0.")
    ] = None,
    workers: WorkersOption = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask scheduler at this address.")
    ] = None,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build a dataset from pairs, or update an existing one.

    A setting that is omitted keeps the value that is stored in the dataset.
    """
    from ..commands.build import build

    arguments = _get_function_arguments(context)
    arguments["credit"] = _create_credit(authors, license)
    arguments["where"] = parse_where(where)
    arguments["crop"] = _parse_crop(crop)
    arguments["white_level"] = _parse_levels(white_level, "--white-level", allow_per_plane=False)
    arguments["black_level"] = _parse_levels(black_level, "--black-level", allow_per_plane=True)
    with show_log_records(verbose):
        summary = build(**arguments, progress=True)
    _print_summary(summary, as_json)
    output_source = context.get_parameter_source("output")
    if output_source and output_source.name == "DEFAULT":
        _warn_if_source_is_copied(sources, summary.output)


def run_simulate(
    context: Context,
    source: Annotated[str, Argument(help="A dataset, or a directory of .hdr or .pic scenes.")],
    output: OutputOption = Path("udcsit-twin"),
    display: Annotated[
        Path | None, Option(metavar="FILE", help="A display from `udcsit calibrate`, instead of the options below.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="scatter|feng", help="The display model. feng only convolves with the point spread function."),
    ] = None,
    psf: Annotated[
        Path | None, Option(metavar="FILE", help="A point spread function (PSF) as .npy, with one or three channels.")
    ] = None,
    pattern: Annotated[
        Path | None, Option(metavar="FILE", help="An image of one display pixel, white where it transmits light.")
    ] = None,
    flares: Annotated[
        str | None,
        Option(metavar="glare,shimmer,streak", help="Draw these flare types as layers, instead of the PSF's flare."),
    ] = None,
    clarity: Annotated[float | None, Option(metavar="X", help="The fraction of light that is not scattered.")] = None,
    transmittance: Annotated[
        float | None, Option(metavar="X", help="The ratio of the input's brightness to the GT's, at the center.")
    ] = None,
    shading: Annotated[
        float | None, Option(metavar="X", help="The fraction of that ratio that is lost in the corners.")
    ] = None,
    shot_noise: Annotated[float | None, Option(metavar="X", help="The noise variance per unit of light.")] = None,
    read_noise: Annotated[
        float | None, Option(metavar="X", help="The standard deviation of the noise at zero light.")
    ] = None,
    lamp_energy: Annotated[
        float | None, Option(metavar="X", help="The brightness of a small clipped lamp, as a multiple of white.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The random seed of the simulation.")] = 0,
    replace: ReplaceOption = False,
    mend: MendOption = False,
    workers: WorkersOption = None,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build a twin: the same GT with simulated inputs."""
    from ..commands.simulate import simulate

    arguments = _get_function_arguments(context)
    if flares is not None:
        arguments["flares"] = re.findall(r"\w+", flares.lower())
    with show_log_records(verbose):
        summary = simulate(**arguments, progress=True)
    _print_summary(summary, as_json)


def _warn_if_source_is_copied(sources: list[str], output_directory: Path) -> None:
    """Tell a user who omitted `-o` that the build has not updated the dataset among `sources`."""
    from udcsit_datasets.format.manifest import WORK_DIRECTORY_NAME

    datasets = [source for source in sources if Path(source, WORK_DIRECTORY_NAME).is_dir()]
    if len(datasets) == 1 and Path(datasets[0]).resolve() != output_directory:
        print(
            f"{datasets[0]} is unchanged, since the output defaults to ./udcsit. "
            f"To update it instead, add -o {shlex.quote(datasets[0])}",
            file=sys.stderr,
        )


def _get_function_arguments(context: Context) -> dict[str, Any]:
    """Return the parsed parameters to pass to the command's Python function, which validates them."""
    return {name: value for name, value in context.params.items() if name not in CLI_ONLY_OPTIONS}


def _create_credit(authors: str | None, license: str | None) -> Credit | None:
    """Return the credit for the user's own pairs, or None if neither `authors` nor `license` is given."""
    from udcsit_datasets.format.manifest import Credit

    from ..pipeline.origins import NOT_STATED

    if not (authors or license):
        return None
    return Credit(name="Own captures", authors=authors or NOT_STATED, license=license or "", rehostable=True)


def _parse_crop(text: str | None) -> tuple[int, int] | str | None:
    """Convert "HxW" to (height, width). None and "auto" are returned unchanged."""
    if text is None or text == "auto":
        return text
    match = re.fullmatch(r"([0-9]+)[xX×]([0-9]+)", text)
    if not match:
        raise BadParameter(f"{text!r} must be HxW, such as 1792x1280, or auto", param_hint="--crop")
    return int(match[1]), int(match[2])


def _parse_levels(text: str | None, option: str, *, allow_per_plane: bool) -> float | tuple[float, ...] | str | None:
    """Convert `text` to one level or, if `allow_per_plane`, to four. None and "auto" are returned unchanged."""
    if text is None or text == "auto":
        return text
    try:
        levels = tuple(map(float, re.split(r"[, ]+", text.strip())))
    except ValueError:
        levels = ()
    if len(levels) == 1:
        return levels[0]
    if len(levels) == 4 and allow_per_plane:
        return levels
    expected = "a number, four comma-separated numbers, or auto" if allow_per_plane else "a number or auto"
    raise BadParameter(f"{text!r} must be {expected}", param_hint=option)


def _print_summary(summary: Summary, as_json: bool = False) -> None:
    if as_json:
        print_json(_serialize_summary(summary))
    else:
        print(*_format_summary(summary), sep="\n  ")


def _serialize_summary(summary: Summary) -> dict[str, Any]:
    changes = {change: [name._asdict() for name in names] for change, names in vars(summary.changes).items()}
    return {
        "output": str(summary.output),
        "revision": summary.manifest.revision if summary.manifest else None,
        "pairs": summary.pairs,
        "changes": changes,
        "left_out": [excluded_pair.model_dump() for excluded_pair in summary.left_out],
        "shards_written": summary.shards_written,
        "remarks": summary.remarks,
    }


def _format_summary(summary: Summary) -> list[str]:
    """Return a title line, then a line for the pair counts, each type of change, each excluded pair and each remark."""
    from udcsit_datasets.errors import format_truncated_list

    if summary.manifest:
        title = f"Built {summary.output}, revision {summary.manifest.revision}"
    else:
        title = f"The plan for {summary.output} (a dry run)"
    pair_count = sum(summary.pairs.values())
    split_counts = ", ".join(f"{count} {split}" for split, count in summary.pairs.items())
    lines = [title, f"{pair_count} {'pair' if pair_count == 1 else 'pairs'}: {split_counts}"]
    for change, pair_names in vars(summary.changes).items():
        if not pair_names or change == "left_out":
            continue
        line = f"{len(pair_names)} {change}"
        is_every_pair_new = change == "added" and len(pair_names) == pair_count
        if change != "kept" and not is_every_pair_new:
            line += f": {format_truncated_list(pair_names, _MAX_LISTED_PAIRS)}"
        lines.append(line)
    lines += [f"excluded {pair.id} ({pair.split}): {pair.reason}" for pair in summary.left_out]
    return [*lines, *summary.remarks]
