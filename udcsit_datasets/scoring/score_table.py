"""A table of methods, and its formatting as plain text, Markdown, LaTeX, CSV and JSON."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import NamedTuple

from ..io.markup import (
    collapse_whitespace,
    escape_latex,
    escape_markdown,
    escape_spreadsheet_text,
    format_text_table,
    to_strict_json,
)
from .pair import REGION_TITLES
from .reports import ALL_GROUP, format_metric_title, get_decimal_count


@dataclass(frozen=True)
class TableEntry:
    """One method's score in one column of a `ScoreTable`.

    Attributes:
        method: The name of the row.
        dataset: The title of the scored pairs and their protocol, or "" if all runs have the same and it has no name.
        group: The group of pairs, such as "All" or "Night".
        metric: The metric, such as "psnr" or "psnr_in_flare".
        mean: The mean over pairs and runs.
        std: The sample standard deviation of the runs' means, or None for one run.
        is_best: Whether no other ranked method of the column has a better mean, as printed.
        difference: `mean` minus the baseline's, or None if there is none.
        interval: The 95% interval of `difference`, or None if there is none or the pairs have only one scene.
        run_count: The number of runs, or None for a published score.
        pair_count: The number of pairs, or None for a published score.
        revision: The dataset's revision, or "" for a published score.
        split: The scored split.
        protocol: The scoring protocol.
        maps_version: The version of the maps, or None if it is unknown or the metric uses no map.
        self_ensemble: Whether the runs were scored with self-ensemble, or None for a published score.
        source: The paper and table of a published score, or else "".
    """

    method: str
    dataset: str
    group: str
    metric: str
    mean: float
    std: float | None = None
    is_best: bool = False
    difference: float | None = None
    interval: tuple[float, float] | None = None
    run_count: int | None = None
    pair_count: int | None = None
    revision: str = ""
    split: str = ""
    protocol: str = ""
    maps_version: int | None = None
    self_ensemble: bool | None = None
    source: str = ""


class _Value(NamedTuple):
    """The text at one row and column."""

    text: str = ""
    is_number: bool = False
    is_best: bool = False


class _Grid(NamedTuple):
    """A table as it is printed. Each column has a title for each header line, and the first column names the rows."""

    titles: list[tuple[str, ...]]
    rows: list[list[_Value]]


@dataclass(frozen=True, repr=False)
class ScoreTable:
    """The result of `table`. Printing it shows the table as plain text, with an asterisk after each best score.

    Attributes:
        entries: The scores, column by column.
        notes: The sentences below the table.
        methods: The order of the rows. Published methods follow them.
        row_title: The title of the column of method names.
        transpose: Whether the methods are printed as columns instead of rows.
    """

    entries: Sequence[TableEntry]
    notes: Sequence[str]
    methods: Sequence[str]
    row_title: str
    transpose: bool

    def to_markdown(self) -> str:
        """Return the table and its notes as Markdown."""
        titles, rows = self._create_grid()
        header = [escape_markdown(_join_titles(column_titles)) for column_titles in titles]
        alignments = ["---", *("---:" for _ in titles[1:])]
        body = [[_format_value(value, escape_markdown, "**{}**") for value in row] for row in rows]
        lines = [f"| {' | '.join(line)} |" for line in [header, alignments, *body]]
        caption = escape_markdown(" ".join(self.notes))
        # A dataset's name can start the caption, where it must not be read as a heading or a list.
        caption = re.sub(r"^(\d*)([#+.)-])", r"\1\\\2", caption)
        return "\n".join([*lines, "", caption])

    def to_latex(self) -> str:
        """Return the notes as LaTeX comments, followed by a `tabular` that needs no package."""
        titles, rows = self._create_grid()
        header = [_format_latex_titles(titles, level) for level in range(len(titles[0]))]
        body = [" & ".join(map(_format_latex_value, row)) + r" \\" for row in rows]
        comments = [f"% {collapse_whitespace(note)}" for note in self.notes]
        begin = r"\begin{tabular}{l" + "r" * (len(titles) - 1) + "}"
        return "\n".join([*comments, begin, r"\hline", *header, r"\hline", *body, r"\hline", r"\end{tabular}"])

    def to_csv(self) -> str:
        """Return one CSV line for each entry, with unrounded numbers. The interval is in `low` and `high`."""
        records = []
        for entry in self.entries:
            record = asdict(entry)
            record["low"], record["high"] = record.pop("interval") or (None, None)
            text_fields = {name: value for name, value in record.items() if isinstance(value, str)}
            records.append(record | {name: escape_spreadsheet_text(text) for name, text in text_fields.items()})
        output = io.StringIO()
        writer = csv.DictWriter(output, records[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
        return output.getvalue()

    def to_json(self) -> str:
        """Return the `entries` and the `notes` as JSON."""
        return to_strict_json({"entries": [asdict(entry) for entry in self.entries], "notes": self.notes})

    def __repr__(self) -> str:
        titles, rows = self._create_grid()
        lines = []
        for level in range(len(titles[0])):
            spans = _list_spans(titles, level)
            lines.append([text for title, width in spans for text in [title, *[""] * (width - 1)]])
        lines += [[value.text for value in row] for row in rows]
        best_flags = [[False] * len(titles)] * len(titles[0]) + [[value.is_best for value in row] for row in rows]
        marked_columns = [any(flags) for flags in zip(*best_flags, strict=True)]
        for line, flags in zip(lines, best_flags, strict=True):
            for index, is_marked in enumerate(marked_columns):
                marker = "*" if flags[index] else " " * is_marked
                line[index] = collapse_whitespace(line[index]) + marker
        notes = [*self.notes, "* marks the best."] if any(marked_columns) else self.notes
        return "\n".join([format_text_table(lines), "", *map(collapse_whitespace, notes)])

    def _create_grid(self) -> _Grid:
        """Return the titles and the values, without the header lines that are empty."""
        methods = list(dict.fromkeys([*self.methods, *(entry.method for entry in self.entries)]))
        columns = {("", "", self.row_title): {method: _Value(method) for method in methods}}
        if any(entry.source for entry in self.entries):
            columns["", "", "Protocol"] = _summarize(self.entries, lambda entry: entry.protocol)
        if any(entry.std is not None for entry in self.entries):
            columns["", "", "Runs"] = _summarize(self.entries, lambda entry: entry.run_count)

        has_groups = any(entry.group != ALL_GROUP or entry.metric in REGION_TITLES for entry in self.entries)
        has_maps_versions = len({entry.maps_version for entry in self.entries if entry.metric in REGION_TITLES}) > 1
        for _, column in groupby(self.entries, key=_get_column_key):
            entries = list(column)
            dataset = entries[0].dataset
            group = _format_group_title(entries[0], has_maps_versions) if has_groups else ""
            metric = "PSNR" if entries[0].metric in REGION_TITLES else format_metric_title(entries[0].metric)
            columns[dataset, group, metric] = {entry.method: _format_mean(entry) for entry in entries}
            differences = {entry.method: _format_difference(entry) for entry in entries}
            if any(value.text for value in differences.values()):
                columns[dataset, group, f"Δ {metric}"] = differences

        if self.transpose:
            _, *other_columns = columns.items()
            rows = [
                [_Value(_join_titles(titles)), *(values.get(method, _Value()) for method in methods)]
                for titles, values in other_columns
            ]
            return _Grid([(self.row_title,), *((method,) for method in methods)], rows)
        levels = [level for level in zip(*columns, strict=True) if any(level)]
        rows = [[values.get(method, _Value()) for values in columns.values()] for method in methods]
        return _Grid(list(zip(*levels, strict=True)), rows)


def format_maps_version(version: int | None) -> str:
    """Return the name of a version of the maps for a header or a note."""
    return "maps of an unknown version" if version is None else f"maps v{version}"


def _get_column_key(entry: TableEntry) -> tuple[object, ...]:
    return entry.dataset, entry.group, entry.metric, entry.maps_version


def _format_group_title(entry: TableEntry, has_maps_versions: bool) -> str:
    if entry.metric not in REGION_TITLES:
        return entry.group
    title = REGION_TITLES[entry.metric]
    if entry.group != ALL_GROUP:
        title = f"{entry.group}, {title.lower()}"
    return f"{title} ({format_maps_version(entry.maps_version)})" if has_maps_versions else title


def _summarize(entries: Iterable[TableEntry], get_attribute: Callable[[TableEntry], object]) -> dict[str, _Value]:
    """Return each method's distinct values of an attribute, separated by slashes."""
    texts_by_method: dict[str, list[str]] = {}
    for entry in entries:
        texts_by_method.setdefault(entry.method, []).append(str(get_attribute(entry) or ""))
    return {method: _Value("/".join(dict.fromkeys(texts))) for method, texts in texts_by_method.items()}


def _format_mean(entry: TableEntry) -> _Value:
    numbers = [entry.mean] if entry.std is None else [entry.mean, entry.std]
    text = " ± ".join(f"{number:z.{get_decimal_count(entry.metric)}f}" for number in numbers)
    return _Value(text, is_number=True, is_best=entry.is_best)


def _format_difference(entry: TableEntry) -> _Value:
    if entry.difference is None:
        return _Value()
    format_spec = f"+z.{get_decimal_count(entry.metric)}f"
    text = format(entry.difference, format_spec)
    if entry.interval:
        low, high = entry.interval
        text += f" ({low:{format_spec}}, {high:{format_spec}})"
    return _Value(text, is_number=True)


def _format_value(value: _Value, escape: Callable[[str], str], bold_template: str) -> str:
    text = escape(value.text)
    return bold_template.format(text) if value.is_best else text


def _join_titles(titles: Iterable[str]) -> str:
    return ", ".join(filter(None, titles))


def _list_spans(titles: Sequence[tuple[str, ...]], level: int) -> list[tuple[str, int]]:
    """Return each title of one header line, with the number of columns that it spans."""
    spans = groupby(titles, key=lambda column_titles: column_titles[: level + 1])
    if level == len(titles[0]) - 1:
        return [(column_titles[level], 1) for column_titles in titles]
    return [(prefix[-1], len(list(columns))) for prefix, columns in spans]


def _format_latex_titles(titles: Sequence[tuple[str, ...]], level: int) -> str:
    texts = []
    for title, width in _list_spans(titles, level):
        text = escape_latex(title)
        texts.append(text if width == 1 else rf"\multicolumn{{{width}}}{{c}}{{{text}}}")
    return " & ".join(texts) + r" \\"


def _format_latex_value(value: _Value) -> str:
    text = value.text.replace("-", "−") if value.is_number else value.text
    return _format_value(value._replace(text=text), escape_latex, r"\textbf{{{}}}")
