"""`udcsit build`, which builds a dataset from source files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from udcsit_datasets.errors import UdcsitError, validate_integers, validate_type
from udcsit_datasets.format.manifest import Credit, SplitLiteral
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.io.urls import resolve_file_url, validate_local_path, validate_not_url

from ..pipeline.execution import ExecutionOptions
from ..pipeline.origins import NOT_STATED
from ..pipeline.request import BuildRequest, Invocation
from ..pipeline.run import run_pipeline
from ..pipeline.settings import SETTING_NAMES
from ..pipeline.subsets import SubsetSelection
from ..pipeline.summary import Summary
from ..storage.workspace import CommandArgument

type StrPath = str | os.PathLike[str]
type Auto = Literal["auto"]

_VALUE_SEPARATORS = {"crop": "x", "black_level": ",", "flares": ","}
"""For the options that take several values in one command-line argument."""


def build(
    sources: StrPath | Sequence[StrPath],
    output: StrPath = "udcsit",
    *,
    annotations: StrPath | None = None,
    pairs: StrPath | Sequence[StrPath] | None = None,
    overrides: StrPath | None = None,
    credit: Credit | None = None,
    split: SplitLiteral | None = None,
    where: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    compact: bool | None = None,
    mend: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    check_roles: bool = True,
    progress: bool = False,
    align: Literal["auto", "none", "dft", "paper"] | None = None,
    crop: tuple[int, int] | Auto | None = None,
    max_shift: int | None = None,
    warp: Literal["none", "rigid", "homography"] | None = None,
    weights: tuple[float, float, float] | None = None,
    max_rotation: float | None = None,
    white_level: float | Auto | None = None,
    black_level: float | Sequence[float] | Auto | None = None,
    planes: str | None = None,
    dtype: Literal["uint16", "float32"] | None = None,
    psf: int | None = None,
) -> Summary:
    """Build a dataset, or update an existing one. The options are those of `udcsit build`.

    The parameters from `align` on are settings, which the dataset stores. None keeps a setting's stored value, and
    "auto" resets it to its default.

    Args:
        sources: Directories, archives or their slices, pair lists, or built datasets.
        output: The dataset's directory.
        annotations: An annotation file (CSV or xlsx) that overrides labels, splits, drops and shifts. Its overrides
            persist until another annotation file changes them.
        pairs: One or more pair lists: tables that name each pair's files in the columns GT and input.
        overrides: A second annotation file, for further overrides.
        credit: The authors and licence of the sources' pairs, unless they belong to a known dataset.
        split: Use only the pairs of this split.
        where: Use only the pairs with these labels, as in `{"streak": True}`.
        limit: Sample this many pairs, stratified by split and label.
        seed: The random seed for `limit`.
        compact: Whether to compress the frames losslessly. None keeps the dataset's current form.
        mend: Repair `output`: keep its pairs and labels, and read from the sources only the frames that those pairs
            need.
        replace: Allow removing pairs, or discarding stored pixels that the sources cannot reproduce.
        dry_run: Only compute the plan, and write nothing.
        workers: The number of threads or processes. By default, one per core.
        scheduler: The address of a Dask scheduler to run on.
        check_roles: Fail if the GT and the input appear to be swapped.
        progress: Show progress on stderr.
        align: The alignment method. "auto" aligns a source only if its pairs need a shift, and "dft" always. "paper"
            uses the paper's search, and "none" does not shift the frames.
        crop: The (height, width) of the stored frames.
        max_shift: The maximum accepted shift, in px. By default 25.
        warp: Resample the GT to correct rotation ("rigid"), or tilt too ("homography").
        weights: The weights of the pixel, Fourier amplitude and phase distances in `align="paper"`. By default
            (1, 0, 1).
        max_rotation: The maximum rotation in each direction, in degrees, that `align="paper"` searches with
            `warp="rigid"`.
        white_level: The sensor's maximum raw value. It overrides a raw file's tag, or the default for other files.
        black_level: The raw value of black, for all planes or per plane. It overrides the tag or default likewise.
        planes: The colors of an array's or a TIFF's four planes, such as "RGGB". By default GRBG.
        dtype: The dtype in which the values of `.npy` files are stored.
        psf: Which of Feng-S's nine point spread functions generates its inputs. By default 5.

    Returns:
        A summary of the build or, after a dry run, of the plan.

    Raises:
        UdcsitError: If a source, a table or an option is invalid, or the plan requires `replace`. The dataset is
            then unchanged.

    Example:
        >>> build("captures", "aligned", max_shift=12).pairs
        {'train': 1, 'test': 1}
    """
    arguments = locals()  # the first statement, so that this snapshot holds only the parameters
    settings = {name: value for name, value in arguments.items() if name in SETTING_NAMES and value is not None}

    validate_integers(1, workers=workers)
    validate_type("credit", credit, Credit | None, "a `Credit`")
    selection = SubsetSelection(split, where or {}, limit, seed)
    if mend and (selection.cli_arguments or credit):
        raise UdcsitError(
            "--mend repairs the dataset's existing pairs, so it takes no --split, --where, --limit or credit; omit them"
        )
    validate_local_path("`output`", output)
    source_paths = _expand_sources(sources)
    pair_list_paths = expand_paths(pairs or ())
    for path in pair_list_paths:
        if not path.is_file():
            raise UdcsitError(f"{path}: no such file; --pairs must name an existing pair list")
    annotation_paths = expand_path_options(annotations=annotations, overrides=overrides)

    source_options: list[CommandArgument] = []
    for path in pair_list_paths:
        source_options += ["--pairs", path]
    other_options: list[CommandArgument] = [*selection.cli_arguments, *format_options(annotation_paths | settings)]
    if compact is not None:
        other_options.append("--compact" if compact else "--no-compact")
    if mend:
        other_options.append("--mend")
    if credit:
        other_options += _format_credit_options(credit)

    request = BuildRequest(
        Invocation("build", source_paths, source_options, other_options),
        expand_path(output).resolve(),
        ExecutionOptions(workers, scheduler, progress),
        sources=source_paths,
        pair_lists=pair_list_paths,
        annotation_files=list(annotation_paths.values()),
        explicit_settings=settings,
        credit=credit,
        selection=selection,
        compact=compact,
        repair=mend,
        replace=replace,
        dry_run=dry_run,
        check_roles=check_roles,
    )
    return run_pipeline(request)


def expand_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    """Expand one path, or a sequence of paths, to a list."""
    if isinstance(paths, str | os.PathLike):
        return [expand_input_path(paths)]
    return [expand_input_path(path) for path in paths]


def expand_input_path(location: StrPath) -> Path:
    """Expand a path or a `file://` URL. Raise UdcsitError for any other URL."""
    path = resolve_file_url(location)
    validate_not_url(path)
    return expand_path(path)


def expand_path_options(**options: StrPath | None) -> dict[str, Path]:
    """Return the expanded path of each option that is set, by option name."""
    for name, path in options.items():
        validate_type(name, path, str | os.PathLike | None, "a file's path")
    return {name: expand_input_path(path) for name, path in options.items() if path}


def format_options(options: Mapping[str, Any]) -> list[CommandArgument]:
    """Convert keyword arguments to command-line arguments. Paths remain `Path` objects."""
    arguments: list[CommandArgument] = []
    for name, value in options.items():
        arguments.append(f"--{name.replace('_', '-')}")
        if isinstance(value, Path):
            arguments.append(value)
        elif not isinstance(value, tuple | list):
            arguments.append(str(value))
        elif name in _VALUE_SEPARATORS:
            arguments.append(_VALUE_SEPARATORS[name].join(map(str, value)))
        else:
            arguments.extend(map(str, value))
    return arguments


def _expand_sources(sources: StrPath | Sequence[StrPath]) -> list[Path]:
    """Return `sources` as a list of expanded paths. Raise UdcsitError if it is empty, or a loaded dataset."""
    if hasattr(sources, "save_to_disk"):
        type_name = type(sources).__name__
        raise UdcsitError(f"`sources` must be paths, not a {type_name}; call `save_to_disk`, and pass that directory")
    paths = expand_paths(sources)
    if not paths:
        raise UdcsitError("`sources` is empty; pass at least one source")
    return paths


def _format_credit_options(credit: Credit) -> list[CommandArgument]:
    options = {"authors": credit.authors, "license": credit.license}
    return format_options({name: value for name, value in options.items() if value not in ("", NOT_STATED)})
