"""A Typer command class that groups its options in the help, and rejects repeated options and URLs as paths."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from .startup import skip_pandas_detection


def get_help_heading(parameter: Any) -> str:
    """Return the heading of the help section that lists `parameter`: its panel, or else "Arguments" or "Options"."""
    panel = getattr(parameter, "rich_help_panel", None)
    return panel if isinstance(panel, str) else f"{parameter.param_type_name.title()}s"


def _is_path_parameter(parameter: Any) -> bool:
    return parameter.type_descriptor.annotation in (Path, list[Path])


def _validate_path_values(option: str, values: str | list[str]) -> None:
    """Raise UdcsitError if a value of `option` is a URL, which Typer would convert to a relative path."""
    for value in [values] if isinstance(values, str) else values:
        if ":/" in value:  # The import is slow, and no URL lacks this substring.
            from udcsit_datasets.io.urls import validate_local_path

            validate_local_path(option, value)


class GroupedCommand(TyperCommand):
    """A command whose help lists its options under headings. Typer's own grouping needs Rich, a slow import."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and fail if a single-valued option is repeated. Typer would silently use the last value."""
        values, _, parsed_parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parsed_parameters).items():
            is_repeatable = parameter.multiple or getattr(parameter, "is_flag", False)
            if count > 1 and not is_repeatable:
                ctx.fail(f"{parameter.opts[0]} is given {count} times, but takes only one value.")
            if _is_path_parameter(parameter):
                _validate_path_values(parameter.opts[0], values[parameter.name])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Run the command. Printing its help does not reach this method."""
        skip_pandas_detection()
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write one help section per heading to `formatter`."""
        records_by_heading = defaultdict(list)
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if not record:
                continue
            usage, help_text = record
            if parameter.param_type_name == "argument":
                usage = usage.split()[0]  # Typer appends the argument's Python type to its name
            records_by_heading[get_help_heading(parameter)].append((usage, help_text))
        for heading, records in records_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(records)
