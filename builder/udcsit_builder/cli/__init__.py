"""The `udcsit` command line, which parses arguments and prints results.

Each `run_*` function imports its implementation when it is called, so that `--help` loads no heavy library. Its
docstring is the command's help text.
"""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from . import build_commands, calibrate_commands, evaluate_commands, inspect_commands, publish_commands, table_commands
from .grouping import GroupedCommand

_SIGINT_EXIT_CODE = 130
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": build_commands.run_demo,
    "build": build_commands.run_build,
    "info": inspect_commands.run_info,
    "verify": inspect_commands.run_verify,
    "report": inspect_commands.run_report,
    "scenes": inspect_commands.run_scenes,
    "audit": inspect_commands.run_audit,
    "publish": publish_commands.run_publish,
    "diff": inspect_commands.run_diff,
    "export": publish_commands.run_export,
    "calibrate": calibrate_commands.run_calibrate,
    "simulate": build_commands.run_simulate,
    "compare": inspect_commands.run_compare,
    "evaluate": evaluate_commands.run_evaluate,
    "table": table_commands.run_table,
    "figure": evaluate_commands.run_figure,
}
"""In the order in which `udcsit --help` lists them."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"udcsit-datasets {version('udcsit-datasets')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede the command's name. Their callbacks handle them."""


def _create_app() -> typer.Typer:
    typer_app = typer.Typer(
        help="Build, inspect, publish and score datasets of under-display camera pairs.",
        callback=_declare_global_options,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in _COMMANDS.items():
        summary_line = (function.__doc__ or "").partition("\n")[0]
        typer_app.command(name, cls=GroupedCommand, short_help=summary_line)(function)
    return typer_app


app = _create_app()


def _skip_final_garbage_collection() -> None:
    """Save the quarter of a second that collecting the imported libraries' objects takes at shutdown."""
    if "triton" not in sys.modules:  # torch's optimizers import it, and it would print its uncollected objects.
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`. An error that the user can fix exits with a message instead of a traceback."""
    atexit.register(_skip_final_garbage_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except SystemExit as system_exit:
        if system_exit.code == _SIGINT_EXIT_CODE:
            print("\nInterrupted. No data is lost; run the same command to resume.", file=sys.stderr)
        raise
    except (ValueError, OSError, MemoryError) as error:
        message = _format_user_error(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def _format_user_error(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None if `error` indicates a bug."""
    from udcsit_datasets.errors import UdcsitError

    if isinstance(error, UdcsitError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; pass a smaller --workers"
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror or error}. Fix that, and run the same command again"
    return None
