"""The output of the commands: JSON and tables on stdout, log records on stderr, and result files."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def print_json(content: Any) -> None:
    """Print `content` as strict JSON."""
    from udcsit_datasets.io.markup import to_strict_json

    print(to_strict_json(content))


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """Print `rows` in aligned columns. The first row is the header."""
    from udcsit_datasets.io.markup import format_text_table

    print(format_text_table([[_format_value(value) for value in row] for row in rows]))


def print_columns(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Print a table with a column per item of `columns`, and a row per key of the first column."""
    row_names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in row_names]
    print_table([["", *columns], *rows])


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


@contextmanager
def show_log_records(verbose: bool) -> Iterator[None]:
    """Print the "udcsit" logger's records of level INFO and above on stderr, if `verbose`, until the context exits."""
    if not verbose:
        yield
        return
    import logging

    class StderrHandler(logging.Handler):
        """A handler that looks up `sys.stderr` per record, since a progress bar redirects it while it is displayed."""

        def emit(self, record: logging.LogRecord) -> None:
            try:
                print(self.format(record), file=sys.stderr)
            except Exception:  # as in logging's own handlers, a failed write must not abort the command
                self.handleError(record)

    logger = logging.getLogger("udcsit")
    previous_level = logger.level
    handler = StderrHandler(logging.INFO)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def write_output_file(path: Path, content: str | bytes) -> None:
    """Validate `path` and write a report, plot or table to it."""
    from udcsit_datasets.io.files import expand_path, write_file

    validate_output_file(path)
    write_file(expand_path(path), content)


def validate_output_file(path: Path) -> None:
    """Raise UdcsitError if `path` is a directory, is in a published revision, or could be one of a dataset's files."""
    from udcsit_datasets.errors import UdcsitError
    from udcsit_datasets.format.manifest import MANIFEST_FILENAME
    from udcsit_datasets.io.files import expand_path
    from udcsit_datasets.io.revisions import validate_unpublished_path

    path = expand_path(path)
    validate_unpublished_path(path)
    if path.is_dir():
        raise UdcsitError(f"{path}: the output path is a directory; pass a file name")
    has_dataset_suffix = path.suffix in (".json", ".md", ".arrow")
    if has_dataset_suffix and any((directory / MANIFEST_FILENAME).exists() for directory in path.resolve().parents[:2]):
        raise UdcsitError(f"{path}: the output path is part of a dataset; pass a path outside the dataset's directory")
