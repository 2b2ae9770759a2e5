"""A dataset for BasicSR, selected in its YAML by `type: UdcsitDataset`. Importing this module registers it."""

import sys
from importlib.util import find_spec
from typing import Any

import torch
from torchvision.transforms import functional, v2

from udcsit_datasets.errors import UdcsitError

from .batching.dataset import PatchDataset
from .batching.reader import Transform
from .sampling.order import PatchOrder, SamplingConfig
from .sampling.selection import select_rows
from .transforms import RandomDihedral

_SPLIT_BY_PHASE = {"train": "train", "val": "validation"}
_SAMPLING_OPTIONS = ("where", "balance", "focus", "uniform_share")


class UdcsitDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A dataset of random patches in the training phase, and of full frames in any other phase.

    Args:
        opt: BasicSR's dataset options. `dataroot` is a directory or a Hub repo. `split`, `revision`, `where`,
            `balance`, `focus` and `uniform_share` are as for `patch_loader`. `gt_size`, `use_hflip` and `use_rot`
            are as in BasicSR.

    Raises:
        UdcsitError: If `opt` has `mean` or `std`, or has `dataroot_gt` or `dataroot_lq` in place of `dataroot`.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        _validate_options(opt)
        self.opt = opt
        is_training = opt["phase"] == "train"
        default_split = _SPLIT_BY_PHASE.get(opt["phase"], "test")
        self._dataset = PatchDataset(
            opt.get("dataroot", "udcsit"),
            split=opt.get("split") or default_split,
            revision=opt.get("revision"),
            transform=_create_augmentation(opt) if is_training else None,
        )
        pairs = self._dataset.pairs
        config = SamplingConfig(**{name: opt[name] for name in _SAMPLING_OPTIONS if name in opt})
        self._rows = select_rows(pairs, config.where).tolist()
        self._order = PatchOrder(pairs, opt.get("gt_size", 256), config) if is_training else None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._rows[index]
        if self._order is None:
            sample = self._dataset[row]
        else:
            # BasicSR passes no epoch to a dataset, and of its workers' generators only torch's does not repeat.
            random_epoch = int(torch.randint(2**31, ()))
            sample = self._dataset[self._order.sample_patch(random_epoch, index)]
        file_name = f"{sample['id']}.npy"
        return sample | {"lq_path": file_name, "gt_path": file_name}


def _validate_options(opt: dict[str, Any]) -> None:
    """Raise UdcsitError for an option of BasicSR's `PairedImageDataset` that would be silently ignored."""
    for name in ("dataroot_gt", "dataroot_lq"):
        if opt.get(name) and "dataroot" not in opt:
            raise UdcsitError(f"UdcsitDataset does not read {name}; set dataroot to the built dataset's directory")
    for name in ("mean", "std"):
        if opt.get(name) is not None:
            raise UdcsitError(f"UdcsitDataset does not apply {name}; remove it, and normalize 0..1 in the network")


def _create_augmentation(opt: dict[str, Any]) -> Transform | None:
    if opt.get("use_rot"):
        return RandomDihedral()
    if opt.get("use_hflip"):
        return v2.RandomHorizontalFlip()
    return None


if find_spec("basicsr"):
    # BasicSR 1.4 imports one function from a module that torchvision has since removed.
    sys.modules.setdefault("torchvision.transforms.functional_tensor", functional)
    from basicsr.utils.registry import DATASET_REGISTRY

    DATASET_REGISTRY.register(UdcsitDataset)
