"""Temporary evaluation mode for modules, including those that a lambda, a partial or a bound method refers to.

torch has no public interface for finding the modules that a function calls, so this module inspects closures and
registers a global forward hook for the duration of the call.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import nn


def get_module(model: object) -> nn.Module | None:
    """Return `model` if it is a module, the module that it is a bound method of, or None."""
    if isinstance(model, nn.Module):
        return model
    instance = getattr(model, "__self__", None)
    return instance if isinstance(instance, nn.Module) else None


def find_referenced_modules(function: object) -> list[nn.Module]:
    """Return the modules that `function` is, wraps or refers to by name. It may also call others."""
    candidates = [function]
    if isinstance(function, partial):
        candidates += [*find_referenced_modules(function.func), *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        with suppress(ValueError):  # A closure variable is still unbound.
            variables = inspect.getclosurevars(function)
            candidates += [*variables.nonlocals.values(), *variables.globals.values()]
    return [module for module in map(get_module, candidates) if module is not None]


@contextmanager
def use_eval_mode(*functions: object) -> Iterator[None]:
    """Disable gradients, and put every module that `functions` call in this thread in `eval` mode until exit."""
    # The key is the module's id, since the hash of a torchmetrics module changes.
    original_modes: dict[int, tuple[nn.Module, bool]] = {}
    thread_id = threading.get_ident()

    def set_eval_mode(module: nn.Module, *_: object) -> None:
        if id(module) not in original_modes and threading.get_ident() == thread_id:
            for submodule in module.modules():
                original_modes.setdefault(id(submodule), (submodule, submodule.training))
            module.eval()

    with ExitStack() as stack, torch.no_grad():
        # Calling `forward` directly bypasses hooks, so the hook alone would miss some modules.
        for function in functions:
            for module in find_referenced_modules(function):
                set_eval_mode(module)
        if any(function is not None and not isinstance(function, nn.Module) for function in functions):
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(set_eval_mode))
        try:
            yield
        finally:
            _restore_modes(list(original_modes.values()))


def _restore_modes(original_modes: list[tuple[nn.Module, bool]]) -> None:
    """Restore each module's `training` flag through `train`, which a LoRA layer overrides to unmerge its weights."""
    # `train` is recursive, so a parent must be restored before its children.
    parents_first = sorted(original_modes, key=lambda entry: len(list(entry[0].modules())), reverse=True)
    for module, was_training in parents_first:
        if module.training != was_training:
            module.train(was_training)
