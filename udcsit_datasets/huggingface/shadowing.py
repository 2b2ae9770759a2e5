"""Detection of a local module or directory named `datasets` that shadows Hugging Face's package."""

from importlib.util import find_spec
from pathlib import Path

from ..errors import UdcsitError


def validate_upstream_datasets() -> None:
    """Raise UdcsitError if `import datasets` would import anything but Hugging Face's package."""
    spec = find_spec("datasets")
    if spec is None:
        return
    directories = list(spec.submodule_search_locations or ())
    if any(Path(directory, "arrow_dataset.py").exists() for directory in directories):
        return
    location = directories[0] if directories else spec.origin
    raise UdcsitError(
        f"{location} shadows Hugging Face's `datasets` package, which this call needs. Rename it, or pass the "
        'dataset\'s path, as in patch_loader("udcsit", split="train"), which does not import `datasets`'
    )
