"""`udcsit simulate`, which builds a dataset's twin, or pairs from a directory of HDR scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

from udcsit_datasets.errors import UdcsitError, validate_integers
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.io.revisions import is_dataset, locate_revision
from udcsit_datasets.io.urls import validate_local_path

from ..pipeline.execution import ExecutionOptions
from ..pipeline.request import BuildRequest, Invocation
from ..pipeline.run import run_pipeline
from ..pipeline.settings import Settings
from ..pipeline.summary import Summary
from ..pipeline.twins import create_twin_pairs, read_calibrated_display, read_kernel
from ..simulation.display import CalibratedDisplay, Display
from ..sources.discovery import DiscoveryResult
from .build import StrPath, expand_input_path, expand_path_options, format_options

_KERNEL_OPTIONS = ("psf", "pattern")
_SCATTER_MODEL_OPTIONS = frozenset({"clarity", "transmittance", "shading", "shot_noise", "read_noise"})


def simulate(
    source: StrPath,
    output: StrPath = "udcsit-twin",
    *,
    display: StrPath | None = None,
    psf: StrPath | None = None,
    pattern: StrPath | None = None,
    seed: int = 0,
    mend: bool = False,
    replace: bool = False,
    workers: int | None = None,
    progress: bool = False,
    model: Literal["scatter", "feng"] | None = None,
    flares: Sequence[Literal["glare", "shimmer", "streak"]] | None = None,
    clarity: float | None = None,
    transmittance: float | None = None,
    shading: float | None = None,
    shot_noise: float | None = None,
    read_noise: float | None = None,
    lamp_energy: float | None = None,
) -> Summary:
    """Build a twin: a dataset with the same GT, ids, splits and labels as `source`, and simulated inputs.

    Args:
        source: A dataset, or a directory of Radiance scenes (`.hdr` or `.pic`).
        output: The twin's directory.
        display: A file from `calibrate`. It defines the whole display, so it excludes the other display options.
        psf: A point spread function (PSF) as `.npy`, with one or three channels.
        pattern: An image of one display pixel, white where it transmits light.
        seed: The random seed for the noise, and for a calibrated display's gain and lamp energies.
        mend: Repair `output`: keep its pairs and labels, and simulate only the frames that those pairs need.
        replace: Allow removing pairs from `output`, or discarding stored pixels that `source` cannot reproduce.
        workers: The number of threads or processes. By default, one per core.
        progress: Show progress on stderr.
        model: The display model. "feng" only convolves with the PSF. The default, "scatter", adds scattering,
            attenuation and noise.
        flares: Draw these flare types as layers around the lamps, instead of the PSF's flare.
        clarity: The fraction of light that is not scattered. By default 0.95.
        transmittance: The ratio of the input's brightness to the GT's, at the center. By default 0.9.
        shading: The fraction of that ratio that is lost in the corners. By default 0.35.
        shot_noise: The noise variance per unit of light, where white is 1. By default 0.0001.
        read_noise: The standard deviation of the noise at zero light. By default 0.001.
        lamp_energy: The assumed brightness of a small clipped lamp, as a multiple of white. By default 360.

    Returns:
        A summary of the build.

    Raises:
        UdcsitError: If the source or an option is invalid, or the twin would replace other data.

    Example:
        >>> simulate("udcsit", "twin", flares=["streak"]).manifest.simulated
        True
    """
    arguments = locals()  # the first statement, so that this snapshot holds only the parameters

    validate_integers(0, seed=seed)
    validate_integers(1, workers=workers)
    validate_local_path("`output`", output)
    source_path = expand_input_path(source)
    output_directory = expand_path(output).resolve()
    if output_directory == source_path.resolve():
        raise UdcsitError(f"{output_directory}: the twin would replace its source; pass another -o")
    display_options = _select_display_options(arguments)
    file_paths = expand_path_options(display=display, psf=psf, pattern=pattern)
    simulated_display = _create_display(display_options, file_paths)

    source_options = format_options(display_options | file_paths | {"seed": seed})
    request = BuildRequest(
        Invocation("simulate", [source_path], source_options),
        output_directory,
        ExecutionOptions(workers, progress=progress),
        generated_pairs=DiscoveryResult(create_twin_pairs(source_path, simulated_display, seed)),
        source_manifests=[locate_revision(source_path).manifest] if is_dataset(source_path) else [],
        explicit_settings={} if mend else asdict(Settings()),
        repair=mend,
        replace=replace,
        check_roles=False,
    )
    return run_pipeline(request)


def _create_display(options: Mapping[str, Any], file_paths: Mapping[str, Path]) -> Display | CalibratedDisplay:
    if "display" not in file_paths:
        kernels: dict[str, Any] = {name: read_kernel(path) for name, path in file_paths.items()}
        return Display(**options, **kernels)
    if other_names := sorted({*options, *file_paths} - {"display"}):
        raise UdcsitError(f"`display` defines the whole display, so it takes no {' or '.join(other_names)}; omit one")
    return read_calibrated_display(file_paths["display"])


def _select_display_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that set a field of the display model, except None values and the kernels' paths."""
    names = [field.name for field in fields(Display) if field.name not in _KERNEL_OPTIONS]
    options = {name: arguments[name] for name in names if arguments[name] is not None}
    scatter_options = sorted(options.keys() & _SCATTER_MODEL_OPTIONS)
    if options.get("model") == "feng" and scatter_options:
        raise UdcsitError(
            f"model='feng' only convolves with the PSF, so it takes no {' or '.join(scatter_options)}; "
            "use model='scatter' for that"
        )
    if "flares" in options:
        flares = options["flares"]
        options["flares"] = (flares,) if isinstance(flares, str) else tuple(flares)
    return options
