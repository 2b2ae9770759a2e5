"""The options and the output that `evaluate` and `table` have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from typer import Option

from .output import validate_output_file, write_output_file

if TYPE_CHECKING:
    from udcsit_datasets.scoring import Scores
    from udcsit_datasets.scoring.score_table import ScoreTable

_FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
_PLAIN_TEXT_FORMATS = ("text", "table")

FormatOption = Annotated[
    str | None,
    Option(
        "--format",
        metavar="FORMAT",
        help="The output format: text (or table), markdown, latex, csv or json. The default follows the suffix of -o, "
        "or else is text.",
    ),
]
OutputFileOption = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write the result to this file instead of printing it.")
]


@dataclass(frozen=True)
class ScoreOutput:
    """The format of a command's result, and its file, which is None for stdout."""

    output_format: str
    path: Path | None

    @classmethod
    def from_options(cls, output_format: str | None, as_json: bool, path: Path | None) -> Self:
        """Validate `--format`, `--json` and `-o`, so that an error precedes the scoring."""
        from udcsit_datasets.errors import validate_choice

        if path is not None:
            validate_output_file(path)
        if output_format is None:
            output_format = _FORMAT_BY_SUFFIX.get(path.suffix.lower() if path else "", "text")
        validate_choice("--format", output_format, (*_PLAIN_TEXT_FORMATS, *_FORMAT_BY_SUFFIX.values()))
        return cls("json" if as_json else output_format, path)

    def write_result(self, result: Scores | ScoreTable) -> None:
        """Print `result`, or write it to the file."""
        is_plain_text = self.output_format in _PLAIN_TEXT_FORMATS
        text = str(result) if is_plain_text else getattr(result, f"to_{self.output_format}")().rstrip()
        if self.path is None:
            print(text)
        else:
            write_output_file(self.path, text + "\n")
            print(f"Wrote {self.path}")


def split_names(values: list[str] | None) -> list[str]:
    """Return the names of an option that may be repeated, and whose values may be comma-separated lists."""
    return [name for value in values or [] for name in value.split(",")]
