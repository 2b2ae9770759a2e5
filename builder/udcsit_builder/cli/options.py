"""The arguments and options that several commands share, and their parsers."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

SPLIT_HELP = "Use only the pairs of this split."
WHERE_HELP = "Use only the pairs with these labels, as in streak=true or time_of_day=day,night."

DatasetArgument = Annotated[
    str, Argument(help="A dataset's directory or URL, or a Hub repo. Append @TAG to select a revision.")
]
OutputOption = Annotated[Path, Option("--output", "-o", metavar="PATH", help="The output path.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
SplitOption = Annotated[str | None, Option(metavar="NAME", help=SPLIT_HELP)]
WhereOption = Annotated[list[str] | None, Option(metavar="LABEL=VALUE", help=WHERE_HELP)]

_LABEL_KEYWORDS = {"true": True, "yes": True, "false": False, "no": False, "unknown": None}
_FLARE_NUMBERS = {"1": True, "0": False}


def parse_where(conditions: list[str] | None) -> dict[str, list[Any]]:
    """Convert `--where LABEL=VALUE[,VALUE...]` conditions to the `where` argument of the Python functions."""
    from udcsit_datasets.labels import FLARES

    values_by_label: dict[str, list[Any]] = {}
    for condition in conditions or []:
        label, separator, text = condition.lower().partition("=")
        if not separator:
            raise BadParameter(f"{condition!r} must be LABEL=VALUE, such as streak=true", param_hint="--where")
        keywords = _LABEL_KEYWORDS | _FLARE_NUMBERS if label in FLARES else _LABEL_KEYWORDS
        values = [keywords.get(value, value) for value in text.split(",")]
        values_by_label.setdefault(label, []).extend(values)
    return values_by_label


def parse_figure_format(output: Path) -> str:
    """Return the Matplotlib format that the suffix of `output` names."""
    suffix = output.suffix.lower()
    if suffix not in (".png", ".svg", ".pdf"):
        raise BadParameter(f"{output} must end in .png, .svg or .pdf", param_hint="-o")
    return suffix.removeprefix(".")
