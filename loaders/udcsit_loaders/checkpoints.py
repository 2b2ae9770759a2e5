"""Checkpoints of a training run, which are replaced atomically and resume only the same experiment."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from udcsit_datasets.errors import UdcsitError, validate_integer, validate_type
from udcsit_datasets.io.files import expand_path, validate_writable_path
from udcsit_datasets.io.urls import redact_url

__all__ = ["Checkpoint", "get_dataset_name", "load_weights"]

# These keys are stored in users' checkpoints, so they must not change.
_CONFIG_KEY = "recipe"
_SAMPLE_COUNT_KEY = "seen"


class Checkpoint:
    """A file with the state of a training run. It is a dict that `torch.load` reads with `weights_only=True`.

    Args:
        path: The file. Its directory is created.
        components: By key, each object that has `state_dict` and `load_state_dict`, such as a network or an optimizer.
            The weights of a compiled or distributed network are saved under the plain network's names.
        config: The settings that must be unchanged for a run to resume, by name. They are saved as "recipe".
        metadata: Further entries of the file. Here and in `config`, NumPy scalars and paths are saved as plain numbers
            and strings.

    Raises:
        UdcsitError: If `path` is a directory, a component has no state, or a value could not be loaded again.
        OSError: If the directory is not writable.

    Example:
        >>> checkpoint = Checkpoint("runs/example.pt", {"model": Restorer()}, config={"seed": 0})
        >>> checkpoint.save(samples_seen=640)
        >>> checkpoint.load()
        640
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        components: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        validate_type("components", components, Mapping, 'a dict, such as {"model": model}')
        self.path = expand_path(path)
        self._components = components
        self._config = _convert_to_builtins(dict(config or {}))
        self._metadata = _convert_to_builtins(dict(metadata or {}))
        for argument, values in (("config", self._config), ("metadata", self._metadata)):
            for name, value in values.items():
                _validate_loadable(f"{argument}[{name!r}]", value)
        for name, component in components.items():
            if not hasattr(component, "load_state_dict"):
                raise UdcsitError(f"components[{name!r}] has no `load_state_dict`; pass a plain value in `metadata`")
            if not isinstance(component, nn.Module):
                _validate_loadable(f"the state of components[{name!r}]", _get_state(component))
        validate_writable_path(self.path)  # Fail now, and not after hours of training.

    def save(self, samples_seen: int) -> None:
        """Replace the file atomically, so that an interruption leaves the previous one intact. Call it on one rank.

        Args:
            samples_seen: The number of samples that all ranks have consumed in all epochs. It is saved as "seen".
        """
        samples_seen = validate_integer("samples_seen", samples_seen, 0)
        state = {name: _get_state(component) for name, component in self._components.items()}
        temporary_path = self.path.with_name(f"{self.path.name}.partial")
        with temporary_path.open("wb") as file:
            torch.save(self._metadata | state | {_CONFIG_KEY: self._config, _SAMPLE_COUNT_KEY: samples_seen}, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.path)

    def load(self) -> int:
        """Restore the components from the file, if it exists. Call it on every rank.

        Returns:
            The saved `samples_seen`, or 0 if there is no file.

        Raises:
            UdcsitError: If the file is not a checkpoint, or has another `config`, or another network's weights.
        """
        if not self.path.exists():
            return 0
        advice = "for a new run, choose another checkpoint path"
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            samples_seen = int(state[_SAMPLE_COUNT_KEY])
        except (LookupError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise UdcsitError(f"{self.path}: it is corrupt, or is not a training checkpoint; {advice}") from error
        for name, value in self._config.items():
            saved_value = state.get(_CONFIG_KEY, {}).get(name)
            if saved_value != value:
                raise UdcsitError(f"{self.path}: it had another {name} ({saved_value}, not {value}); {advice}")
        for name, component in self._components.items():
            if name not in state:
                raise UdcsitError(f"{self.path}: it has no entry {name!r}; {advice}")
            if isinstance(component, nn.Module):
                load_weights(component, state[name], self.path)
            else:
                component.load_state_dict(state[name])
        return samples_seen


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], checkpoint_path: str | os.PathLike[str]) -> None:
    """Load weights that have the plain network's names into a network, which may be compiled or distributed.

    Args:
        model: The network.
        weights: A network's entry of a `Checkpoint`.
        checkpoint_path: The file that `weights` is from, for the error message.

    Raises:
        UdcsitError: If the names or shapes are those of another network.

    Example:
        >>> load_weights(Restorer(), Restorer().state_dict(), "runs/example.pt")
    """
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    expected = _get_weights(model)
    if weights.keys() != expected.keys() or any(weights[name].shape != expected[name].shape for name in expected):
        raise UdcsitError(f"{checkpoint_path}: the names or shapes of its weights are those of another network")
    set_model_state_dict(model, dict(weights))


def get_dataset_name(location: str | os.PathLike[str]) -> str:
    """Return the last component of a dataset's location, as a name for the files of a run.

    Args:
        location: A directory, a URL or a Hub repo.

    Returns:
        A name without the user, password and query of a URL.

    Example:
        >>> get_dataset_name("https://user:password@example.org/data/udcsit?token=a/b")
        'udcsit'
    """
    return Path(redact_url(location)).resolve().name


def _get_state(component: Any) -> Any:
    if isinstance(component, nn.Module):
        return _get_weights(component)
    return _convert_to_builtins(component.state_dict())  # A schedule that uses NumPy leaves its scalars there.


def _convert_to_builtins(value: Any) -> Any:
    """Replace the NumPy scalars and the paths in nested dicts, lists and tuples, since `weights_only` rejects them."""
    if type(value) is dict:
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_to_builtins, value))
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate_loadable(description: str, value: Any) -> None:
    """Raise UdcsitError unless `value` can be saved, and then loaded with `weights_only=True`."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UdcsitError(
            f"{description} has a value of type {type(value).__name__} that a checkpoint cannot restore; "
            "use only numbers, strings, tensors, lists and dicts"
        ) from None


def _get_weights(model: nn.Module) -> dict[str, Any]:
    """Return the state dict of `model`, without the prefixes of `torch.compile` and `DistributedDataParallel`."""
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(model)
