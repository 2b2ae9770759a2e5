"""The `table` command, which turns saved scores into a paper's table."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from .options import JsonOption
from .score_output import FormatOption, OutputFileOption, ScoreOutput, split_names


def run_table(
    runs: Annotated[
        list[str] | None,
        Argument(
            metavar="NAME=FILES",
            help="A method's name and its files of `evaluate --json`, one per seed, as in ours='runs/ours-*.json'. "
            "Without names, each file is a method. Append ::MODEL to select models of a file that has several.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="psnr, ssim, lpips, a region's metric such as psnr_in_flare, or a custom one. Separate several with "
            "commas. The default is those of the first three that were scored.",
        ),
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="all (the default), a group such as night, labels for every label's group, or a region such as "
            "inside-flare. Separate several with commas.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="NAME", help="Add each method's paired difference from this method, with a 95% interval."),
    ] = None,
    published: Annotated[
        bool, Option("--published", help="Add the paper's Tables 4 and C.1. Runs must be of the official test split.")
    ] = False,
    dataset: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILES", help="Name the dataset that these files were scored on. Repeat for each dataset."),
    ] = None,
    transpose: Annotated[bool, Option("--transpose", help="Print the methods as columns.")] = False,
    output_format: FormatOption = None,
    output: OutputFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a paper's table from saved scores.

    Each method is a row, with the mean and standard deviation over its seeds. Runs on different pairs or under
    different protocols get separate columns.
    """
    from ..commands.table import table

    score_output = ScoreOutput.from_options(output_format, as_json, output)
    runs = runs or []
    has_names = any(_split_argument(argument)[0] is not None for argument in runs)
    score_table = table(
        _parse_named_sources(runs, "FILES") if has_names else runs,
        metrics=split_names(metric) or None,
        groups=split_names(group) or "All",
        baseline=baseline,
        published=published,
        datasets=_parse_named_sources(dataset or [], "--dataset"),
        transpose=transpose,
    )
    score_output.write_result(score_table)


def _parse_named_sources(arguments: list[str], parameter: str) -> dict[str, list[str]]:
    """Return the sources of `NAME=SOURCE` arguments, by name.

    The arguments that follow a lone `NAME=` belong to it, so that a shell can expand `ours= runs/ours-*.json`.
    """
    sources_by_name: dict[str, list[str]] = {}
    open_name = None
    for name, source in map(_split_argument, arguments):
        if name is not None:
            sources_by_name.setdefault(name, []).extend([source] if source else [])
            open_name = None if source else name
        elif open_name is not None:
            sources_by_name[open_name].append(source)
        else:
            raise BadParameter(
                f"{source} has no name. Write NAME={source}; if the shell expanded a glob, quote it, "
                "as in ours='runs/ours-*.json'",
                param_hint=parameter,
            )
    return sources_by_name


def _split_argument(argument: str) -> tuple[str | None, str]:
    """Return the name, or None, and the source. Both can contain "=", so the first split that matches a file wins."""
    from ..commands.table import find_paths

    parts = argument.split("=")
    for index in range(len(parts)):
        source = "=".join(parts[index:])
        if not source or find_paths(source)[0]:
            return "=".join(parts[:index]) if index else None, source
    name, separator, source = argument.partition("=")
    return (name, source) if separator else (None, argument)
