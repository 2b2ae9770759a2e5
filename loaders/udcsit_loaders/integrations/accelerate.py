"""Workarounds for Accelerate. It does not notify a sampler of `prepare`, so its calls are detected on the stack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from udcsit_datasets.errors import UdcsitError

from .call_stack import find_calling_frame


@dataclass(frozen=True)
class AccelerateShardAdapter:
    """An adapter that cancels the sharding of `Accelerator.prepare`, which cannot be disabled.

    Accelerate distributes a loader's batches among the ranks, and pads the last ones with duplicates. The adapter
    therefore yields each batch of this rank's partition once per rank, already padded with None, so that whichever
    copy Accelerate selects is correct.
    """

    rank: int
    world_size: int
    batch_size: int
    drop_last: bool

    @classmethod
    def from_call_stack(cls) -> "AccelerateShardAdapter | None":
        """Return an adapter for the `BatchSamplerShard` that is calling the sampler, or None if there is none."""
        frame = find_calling_frame("accelerate", "BatchSamplerShard")
        if frame is None:
            return None
        shard = frame.f_locals["self"]
        batch_size = shard.batch_sampler.batch_size
        if frame.f_code.co_name.startswith("_iter"):
            shard.batch_size = batch_size  # The shard's copy is stale after `set_epoch(batch_size=)`.
        if shard.split_batches:
            if batch_size % shard.num_processes:
                raise UdcsitError(
                    f"batch_size={batch_size} is not valid with split_batches=True; "
                    f"choose a multiple of the {shard.num_processes} processes"
                )
            batch_size //= shard.num_processes
        return cls(shard.process_index, shard.num_processes, batch_size, shard.drop_last)

    def compute_length(self, partition_length: int) -> int:
        """Return the number of items that `replicate_batches` yields for a partition of `partition_length` items."""
        if self.drop_last:
            batch_count = partition_length // self.batch_size
        else:
            batch_count = math.ceil(partition_length / self.batch_size)
        return batch_count * self.batch_size * self.world_size

    def replicate_batches(self, partition: Iterator[Any]) -> Iterator[Any]:
        """Yield the items of each batch of `partition` `world_size` times, padded with None to `batch_size`."""
        while batch := list(islice(partition, self.batch_size)):
            padding = [None] * (self.batch_size - len(batch))
            if not (padding and self.drop_last):
                yield from (batch + padding) * self.world_size


def is_accelerate_starting_iteration() -> bool:
    """Return whether Accelerate is starting to iterate over a loader.

    It then calls `set_epoch` with its own iteration count, which would overwrite the epoch that the user set.
    """
    return find_calling_frame("accelerate", "DataLoaderShard.__iter__") is not None
