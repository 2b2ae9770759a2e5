"""Small stub networks with the calling conventions of the networks that were published for UDC-SIT."""

import torch
from torch import nn
from torch.nn import functional


class AffineNetwork(nn.Module):
    """Computes 0.9·x + 0.02 until it is trained, as do its subclasses. It has dropout and an unused layer."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.offset = nn.Parameter(torch.tensor(0.02))
        self.dropout = nn.Dropout(0.1)
        self.unused_layer = nn.Linear(1, 1)

    def forward(self, x):
        return self.gain * self.dropout(x) + self.offset


class MultiScaleNetwork(AffineNetwork):
    """Returns a list of outputs from the coarsest scale to the finest, like ECFNet and SFIM."""

    def forward(self, x):
        return [functional.avg_pool2d(AffineNetwork.forward(self, x), factor) for factor in (8, 4, 2, 1)]


class MultipleOfEightNetwork(AffineNetwork):
    """Requires a height and width that are multiples of 8, like UDC-UNet."""

    def forward(self, x):
        return functional.pixel_shuffle(super().forward(functional.pixel_unshuffle(x, 8)), 8)


class SquareInputNetwork(AffineNetwork):
    """Requires a square input, like Uformer, which reshapes its token sequence to a square."""

    def forward(self, x):
        side_length = int(x[0, 0].numel() ** 0.5)
        return super().forward(x.flatten(2)).view(len(x), -1, side_length, side_length)


class PsfInputNetwork(AffineNetwork):
    """Takes a point spread function as its second argument, like DISCNet."""

    def forward(self, x, psf):
        return super().forward(x) + psf.sum()
