"""`udcsit table`: a paper's table from the saved scores of several methods and seeds."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from udcsit_datasets.errors import UdcsitError, validate_type
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.scoring import Scores
from udcsit_datasets.scoring.runs import Run, convert_to_runs, read_runs
from udcsit_datasets.scoring.score_table import ScoreTable
from udcsit_datasets.scoring.table_entries import create_table

type RunSource = str | os.PathLike[str] | Scores
type RunSources = RunSource | Iterable[RunSource]

_MODEL_SEPARATOR = "::"


def table(
    runs: Mapping[str, RunSources] | RunSources = (),
    *,
    metrics: str | Sequence[str] | None = None,
    groups: str | Sequence[str] = "All",
    baseline: str | None = None,
    published: bool = False,
    datasets: Mapping[str, RunSources] | None = None,
    transpose: bool = False,
) -> ScoreTable:
    """Make a table with a row for each method, and the mean and standard deviation over that method's runs.

    Runs share a column only if they have the same pairs and protocol and, for a region, the same version of the maps.

    Args:
        runs: For each method's name, its runs: a scores JSON's path, a glob, a `Scores`, or a list of these. Without
            names, each file is a method. If a source has several models, each gets a row, unless "::" and a pattern
            after the path select the models that are the method's runs.
        metrics: "psnr", "ssim", "lpips", a region's metric such as "psnr_in_flare", or a custom one. The default is
            those of the first three that were scored.
        groups: "All", a group of pairs such as "Night", "labels" for every label's group, or a region such as
            "Inside flare", which has only PSNR.
        baseline: The method from which each other gets a paired difference, with a 95% interval over scenes and seeds.
        published: Whether to add the rows of the UDC-SIT paper's Tables 4 and C.1.
        datasets: For each dataset's name, one or more runs that were scored on it. The names are the columns' titles.
        transpose: Whether to print the methods as columns.

    Returns:
        The table, which has its numbers in `entries`.

    Raises:
        UdcsitError: If a source matches no file, is not a scores JSON, or is in two methods; if a name is not valid;
            or if `published` is set and a run is not of the whole official test split.

    Example:
        >>> scores = evaluate({"input": None, "brighter": lambda lq: 1.2 * lq}, "udcsit", progress=False)
        >>> result = table(scores, metrics="psnr", baseline="input")
        >>> [entry.method for entry in result.entries if entry.is_best]
        ['brighter']
    """
    reader = _RunReader()
    runs_by_method = _read_named_runs(runs, reader) if isinstance(runs, Mapping) else _read_unnamed_runs(runs, reader)
    datasets = datasets or {}
    validate_type("datasets", datasets, Mapping, 'a dict, such as {"UDC-SIT": "runs/ours-0.json"}')
    return create_table(
        runs_by_method,
        metrics=[metrics] if isinstance(metrics, str) else metrics,
        groups=[groups] if isinstance(groups, str) else groups,
        baseline=baseline,
        published=published,
        runs_by_dataset={name: list(reader.read(name, sources)) for name, sources in datasets.items()},
        transpose=transpose,
    )


def find_paths(source: str | os.PathLike[str]) -> tuple[list[Path], str | None]:
    """Return the paths that `source` matches, and its model pattern if it has one. A literal path takes precedence."""
    path = expand_path(source)
    if path.exists():
        return [path], None
    paths = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern can be absolute)
    file_pattern, separator, model_pattern = os.fspath(source).partition(_MODEL_SEPARATOR)
    if paths or not separator:
        return paths, None
    return find_paths(file_pattern)[0], model_pattern


class _RunReader:
    """Reads each file or `Scores` once, so that a repeated source gives the same `Run` objects."""

    def __init__(self) -> None:
        self._runs_by_path: dict[Path, list[Run]] = {}
        self._converted_scores: list[tuple[Scores, list[Run]]] = []

    def read(self, name: str | None, sources: RunSources) -> dict[Run, bool]:
        """Return the distinct runs of `sources`, each with whether it needs a row named after its model."""
        if name is not None:
            validate_type("name", name, str, "a string")
            if not name.strip():
                raise UdcsitError("a method or a dataset has an empty name; write it as in ours='runs/ours-*.json'")
        source_list: Iterable[object] = [sources]
        if isinstance(sources, Iterable) and not isinstance(sources, str | Mapping):
            source_list = sources
        needs_model_name: dict[Run, bool] = {}
        for source in source_list:
            needs_model_name |= self._read_source(source)
        if name is not None and not needs_model_name:
            raise UdcsitError(f"{name!r} has no runs; pass a scores JSON, a glob or a `Scores`")
        return needs_model_name

    def _read_source(self, source: object) -> dict[Run, bool]:
        if isinstance(source, Scores):
            runs = self._convert_scores(source)
            return dict.fromkeys(runs, len(runs) > 1)
        if not isinstance(source, str | os.PathLike):
            raise UdcsitError(
                f"a run must be a path, a glob or a `Scores`; got a value of type {type(source).__name__}"
            )
        if isinstance(source, str) and source.startswith("{\n"):
            raise UdcsitError("a run is the text of a JSON file; pass its path, or the `Scores` without `to_json()`")
        paths, model_pattern = find_paths(source)
        if not paths:
            raise UdcsitError(f"no file matches {os.fspath(source)!r}; check the path, relative to {Path.cwd()}")
        needs_model_name: dict[Run, bool] = {}
        for path in paths:
            runs = self._read_file(path)
            if model_pattern is None:
                needs_model_name |= dict.fromkeys(runs, len(runs) > 1)
            else:
                needs_model_name |= dict.fromkeys(_select_models(runs, model_pattern), False)
        return needs_model_name

    def _read_file(self, path: Path) -> list[Run]:
        resolved_path = path.resolve()
        if resolved_path not in self._runs_by_path:
            self._runs_by_path[resolved_path] = read_runs(path)
        return self._runs_by_path[resolved_path]

    def _convert_scores(self, scores: Scores) -> list[Run]:
        for converted_scores, runs in self._converted_scores:
            if converted_scores is scores:
                return runs
        runs = convert_to_runs(scores, f"Scores object {len(self._converted_scores) + 1}")
        self._converted_scores.append((scores, runs))
        return runs


def _select_models(runs: Sequence[Run], pattern: str) -> list[Run]:
    selected_runs = [run for run in runs if run.model == pattern or fnmatchcase(run.model, pattern)]
    if not selected_runs:
        models = ", ".join(run.model for run in runs)
        raise UdcsitError(f"{runs[0].source} has no model that matches {pattern!r}; choose from {models}")
    return selected_runs


def _read_named_runs(sources_by_name: Mapping[str, RunSources], reader: _RunReader) -> dict[str, list[Run]]:
    """Return the runs by method. The models of a source that has several become the methods "name/model"."""
    runs_by_method = defaultdict(list)
    method_by_run: dict[Run, str] = {}
    for name, sources in sources_by_name.items():
        for run, needs_model_name in reader.read(name, sources).items():
            method = f"{name}/{run.model}" if needs_model_name else name
            if run in method_by_run:
                raise UdcsitError(
                    f"{run.source} is a run of both {method_by_run[run]!r} and {method!r}; make the globs more specific"
                )
            method_by_run[run] = method
            runs_by_method[method].append(run)
    return dict(runs_by_method)


def _read_unnamed_runs(sources: RunSources, reader: _RunReader) -> dict[str, list[Run]]:
    """Return each run as a method, under the first kind of name that is distinct for all the runs."""
    runs = list(reader.read(None, sources))
    stems = [run.path.stem if run.path else run.model for run in runs]
    candidates = [
        stems,
        [run.model for run in runs],
        [run.source for run in runs],
        [f"{stem}/{run.model}" for stem, run in zip(stems, runs, strict=True)],
        [f"{run.source}/{run.model}" for run in runs],
    ]
    names = next(names for names in candidates if len(set(names)) == len(runs))
    return {name: [run] for name, run in zip(names, runs, strict=True)}
