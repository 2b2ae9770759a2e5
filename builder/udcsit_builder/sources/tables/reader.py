"""Parsing of CSV, TSV and xlsx tables into rows with canonical column names, for any usual delimiter or encoding."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import normalize_filename

from ..archives.members import translate_zip_errors
from ..names import normalize_word

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_TABLE_BYTES = 32 * 2**20
_MAX_ROWS = 500_000
_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_BYTES = 2**16
"""The length of the prefix of an oversized text file that is searched for a header."""
_DELIMITERS = (",", ";", "\t", "|")
_MAX_XLSX_COLUMNS = 256
_MAX_XLSX_ROW_NUMBER = 2**20
_MAX_XLSX_UNCOMPRESSED_BYTES = 8 * MAX_TABLE_BYTES
_XLSX_ERRORS = (OSError, EOFError, LookupError, ValueError, TypeError, SyntaxError, RuntimeError, zipfile.BadZipFile)
_UNCALCULATED_FORMULA = "\0formula"
"""The sentinel for a formula with no stored result. XML cannot hold a NUL, so no xlsx field has this text."""

type _Lines = Iterator[list[str]]
type _NumberedLines = Iterator[tuple[int, list[str]]]


class NoHeaderError(UdcsitError):
    """The error for a file that lacks the expected header, and so may be an unrelated table."""


@dataclass(frozen=True)
class TableRow:
    """One row of a table, with the location that messages show."""

    table_name: str
    number: int
    """The row number, starting at 1."""
    fields: dict[str, str]
    """The text in each known column, by canonical column name."""
    ignored_columns: tuple[str, ...] = ()
    """The headers of the table's other columns."""

    def make_error(self, cause: str) -> UdcsitError:
        """Return an error whose message is the row's location followed by `cause`."""
        return UdcsitError(f"{self.table_name}, row {self.number}: {cause}")


def read_rows(
    path: Path,
    display_name: str,
    column_aliases: Mapping[str, Collection[str]],
    is_header: Callable[[set[str]], bool],
    expected_header: str,
) -> list[TableRow]:
    """Return the non-empty rows below the first line whose known columns satisfy `is_header`.

    `column_aliases` maps each canonical column name to the normalized headers that denote it. If no line is a header,
    raise NoHeaderError with `expected_header` in its message.
    """
    if not path.is_file():
        raise UdcsitError(f"{display_name}: no such file")
    # An oversized file is an error only if it has the header. Otherwise it may be unrelated.
    is_oversized = path.stat().st_size > MAX_TABLE_BYTES
    if zipfile.is_zipfile(path):
        candidate_tables = _iterate_worksheets(path, display_name)
    else:
        candidate_tables = _iterate_csv_readers(path, _HEADER_SEARCH_BYTES if is_oversized else -1)
    columns_by_alias = {alias: column for column, aliases in column_aliases.items() for alias in aliases}

    for lines in candidate_tables:
        numbered_lines = ((number, line) for number, line in enumerate(lines, start=1) if "".join(line).strip())
        for number, header in _iterate_header_candidates(numbered_lines):
            columns = [columns_by_alias.get(_normalize_header(text)) for text in header]
            known_columns = [column for column in columns if column]
            if not is_header(set(known_columns)):
                continue
            if is_oversized:
                raise UdcsitError(f"{display_name}: a table may have at most {MAX_TABLE_BYTES // 2**20} MB")
            _validate_calculated(TableRow(display_name, number, {}), header)
            _validate_unique_columns(display_name, known_columns)
            return _parse_body(display_name, header, columns, numbered_lines)
    raise NoHeaderError(f"{display_name}: no header row found; it needs {expected_header}")


def _iterate_header_candidates(lines: _NumberedLines) -> _NumberedLines:
    with suppress(csv.Error):  # a file that cannot be parsed this early is not a table
        yield from islice(lines, _HEADER_SEARCH_LINES)


def _normalize_header(text: str) -> str:
    """Normalize `text` up to its first bracket. The paper's headers list their label numbers in brackets."""
    title = re.sub(r"[(\[].*", "", text, flags=re.DOTALL)
    return normalize_word(title)


def _validate_unique_columns(display_name: str, columns: list[str]) -> None:
    if len(set(columns)) < len(columns):
        duplicate = max(columns, key=columns.count)
        raise UdcsitError(f"{display_name}: two columns both mean {duplicate}; remove one")


def _validate_calculated(row: TableRow, fields: Collection[str]) -> None:
    if _UNCALCULATED_FORMULA in fields:
        raise row.make_error(
            "it has a formula whose result is not stored in the file; recalculate and save the file in a "
            "spreadsheet program, or replace the formulas with values"
        )


def _parse_body(
    display_name: str, header: list[str], columns: list[str | None], lines: _NumberedLines
) -> list[TableRow]:
    """Return the rows in `lines`, except those that repeat `header` or are empty in all known columns."""
    ignored_columns = tuple(
        text.strip() for text, column in zip(header, columns, strict=True) if text.strip() and not column
    )
    rows: list[TableRow] = []
    try:
        for number, line in lines:
            padded_line = line + [""] * (len(columns) - len(line))
            fields = {column: text.strip() for column, text in zip(columns, padded_line, strict=False) if column}
            if not any(fields.values()) or line == header:
                continue
            if len(rows) >= _MAX_ROWS:
                raise UdcsitError(f"{display_name}: a table may have at most {_MAX_ROWS:,} rows with data")
            row = TableRow(display_name, number, fields, ignored_columns)
            _validate_calculated(row, fields.values())
            if any(text.strip() for text in line[len(columns) :]):
                raise row.make_error("it has more fields than the header; quote any value that contains the delimiter")
            if "\N{REPLACEMENT CHARACTER}" in "".join(fields.values()):
                raise row.make_error("it has characters that are not UTF-8; save the table as CSV UTF-8")
            rows.append(row)
    except csv.Error as error:
        raise UdcsitError(f"{display_name}: {error}; look for a quote that is never closed") from None
    return rows


def _iterate_csv_readers(path: Path, max_bytes: int) -> Iterator[_Lines]:
    """Yield a reader of the file for each usual delimiter. Only the correct delimiter produces a header."""
    with path.open("rb") as stream:
        content = stream.read(max_bytes)
    text_encoding = json.detect_encoding(content)  # UTF-8, or UTF-16 if there is a byte order mark
    text = content.decode(text_encoding, errors="replace")
    for delimiter in _DELIMITERS:
        yield csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _iterate_worksheets(path: Path, display_name: str) -> Iterator[_Lines]:
    """Yield the lines of each worksheet. openpyxl loads either results or formulas, so the file is opened twice."""
    import openpyxl

    with path.open("rb") as stream:
        with _translate_xlsx_errors(display_name, NoHeaderError):
            archive = zipfile.ZipFile(stream)
            if sum(member.file_size for member in archive.infolist()) > _MAX_XLSX_UNCOMPRESSED_BYTES:
                raise ValueError(f"it decompresses to more than {_MAX_XLSX_UNCOMPRESSED_BYTES // 2**20} MB")
            values = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(stream, read_only=True)
            has_placeholders = _has_placeholder_results(archive)
        for value_worksheet, formula_worksheet in zip(values.worksheets, formulas.worksheets, strict=True):
            yield _iterate_worksheet_lines(display_name, value_worksheet, formula_worksheet, has_placeholders)


def _has_placeholder_results(archive: zipfile.ZipFile) -> bool:
    """Return whether the workbook requests recalculation. XlsxWriter does so, and stores 0 as every result."""
    documents = (archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
    return any(re.search(rb'fullCalcOnLoad="(1|true)"', document) for document in documents)


def _iterate_worksheet_lines(
    display_name: str, value_worksheet: Any, formula_worksheet: Any, has_placeholders: bool
) -> _Lines:
    """Yield the fields of each row as text."""

    def format_field(value_cell: Any, formula_cell: Any) -> str:
        value = value_cell.value
        if formula_cell.data_type == "f":
            # A result of "" is also None, but has the data type "str".
            is_missing = value is None and value_cell.data_type != "str"
            if is_missing or (has_placeholders and value == 0):
                return _UNCALCULATED_FORMULA
        return "" if value is None else str(value)

    # Some programs record incorrect dimensions.
    value_worksheet.reset_dimensions()
    formula_worksheet.reset_dimensions()
    with _translate_xlsx_errors(display_name, UdcsitError):
        rows = zip(value_worksheet.rows, formula_worksheet.rows, strict=True)
        for number, (values, formulas) in enumerate(rows, start=1):
            if number > _MAX_XLSX_ROW_NUMBER:
                raise ValueError(f"it has a row number above {_MAX_XLSX_ROW_NUMBER:,}")
            yield list(map(format_field, values[:_MAX_XLSX_COLUMNS], formulas, strict=False))


@contextmanager
def _translate_xlsx_errors(display_name: str, error_type: type[UdcsitError]) -> Iterator[None]:
    try:
        with translate_zip_errors():
            yield
    except _XLSX_ERRORS as error:
        raise error_type(f"{display_name}: cannot be read as xlsx ({error}); save it as CSV") from None


def parse_integer(text: str) -> int | None:
    """Return the integer in a text such as `3`, `3.0`, `3,0` or `3E+00`, or None if it is not an integer."""
    normalized_text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    match = re.fullmatch(r"'?([+-]?[0-9]{1,30})(?:[.,]0{0,2})?(?:[eE]\+00)?", normalized_text)
    return int(match[1]) if match else None


def normalize_id(text: str) -> str:
    """Return one form for `317`, `0317`, `317.0` and `GT/317.npy`, since spreadsheets reformat ids."""
    path = text.strip().removeprefix("'")
    filename = re.split(r"[/\\]", path)[-1]
    stem = re.sub(r"\.(npy|png|jpe?g|tiff?|dng|cr[w23]|nef|arw|raf|orf|rw2)$", "", normalize_filename(filename))
    number = parse_integer(stem)
    return stem if number is None else str(number)
