"""The rank of this process and the world size, under any launcher."""

import os

import torch

from udcsit_datasets.errors import UdcsitError


def has_process_group() -> bool:
    """Return whether the default process group of `torch.distributed` is initialized."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def resolve_rank_and_world_size(rank: int | None = None, num_replicas: int | None = None) -> tuple[int, int]:
    """Return (rank, world size). An argument that is None is read from the process group or torchrun's variables."""
    launcher_rank, launcher_world_size = _detect_rank_and_world_size()
    world_size = launcher_world_size if num_replicas is None else num_replicas
    if rank is None:
        rank = launcher_rank if world_size > 1 else 0
    if rank is None:
        raise UdcsitError(f"num_replicas={world_size} requires `rank`, or a torch.distributed process group")
    if not 0 <= rank < world_size:
        raise UdcsitError(f"rank={rank} is not valid; choose from 0 to {world_size - 1}")
    return rank, world_size


def _detect_rank_and_world_size() -> tuple[int | None, int]:
    if has_process_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None, 1
