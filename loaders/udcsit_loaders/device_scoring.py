"""Scoring on a torch device: the backend of `udcsit_datasets.scoring`, and the transfer of a pair's frames.

For PSNR and SSIM, the backend uses only elementwise operations, indexing and sums in float32. TF32 and autocast would
reduce the precision of a convolution or a matrix product, and atomic additions would make the scores vary between runs.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.scoring import Reference
from udcsit_datasets.scoring.backend import ArrayBackend, ConvolutionFunction, compute_gaussian_kernel


class TorchBackend(ArrayBackend):
    """The array operations of scoring, on `device`."""

    namespace = torch
    strip_pixel_count = 2**24  # Large strips need few kernel launches. The limit only bounds the memory.
    feature_strip_pixel_count = 2**15

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._uses_pinned_memory = device.type == "cuda"

    def stage_array(self, array: np.ndarray) -> Tensor:
        """Copy `array` to host memory for `upload_tensor`. It queues no work on the device, so any thread may."""
        dtype = getattr(torch, array.dtype.name)
        tensor = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=self._uses_pinned_memory)
        tensor.numpy()[...] = array
        return tensor

    def upload_tensor(self, staged_tensor: Tensor) -> Tensor:
        """Return a copy of a result of `stage_array` on the device."""
        return staged_tensor.to(self.device, non_blocking=self._uses_pinned_memory, copy=True)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device."""
        return self.upload_tensor(self.stage_array(array))

    def allocate_like(self, array: Tensor) -> Tensor:
        """Return an uninitialized, contiguous tensor like `array`."""
        return array.new_empty(array.shape)

    def read_scalars(self, scalars: Sequence[Tensor]) -> list[float]:
        """Wait for the device, and return the values of `scalars`."""
        return torch.stack([scalar.float() for scalar in scalars]).tolist()

    def apply_gaussian_filter(self, plane: Tensor, radius: int, sigma: float) -> Tensor:
        """Filter each axis as a weighted sum of shifted views. The border is 0."""
        weights = compute_gaussian_kernel(radius, sigma)
        for axis in (0, 1):
            interior_length = plane.shape[axis] - 2 * radius
            shifted_planes = plane.unfold(axis, interior_length, 1).movedim((axis, 2), (0, axis + 1))
            plane = self.sum_weighted_planes(shifted_planes, weights)
        return functional.pad(plane, [radius] * 4)

    def sum_weighted_planes(self, frame: Tensor, weights: np.ndarray) -> Tensor:
        """Accumulate the weighted planes one at a time."""
        (first_plane, first_weight), *other_terms = zip(frame, weights.tolist(), strict=True)
        total = first_plane * first_weight
        for plane, weight in other_terms:
            total.add_(plane, alpha=weight)
        return total

    def sum_selected(self, values: Tensor, selection: Tensor) -> Tensor:
        """Sum the selected values without boolean indexing, which would wait for the device."""
        return (values * selection).sum()

    def sum_blocks(self, plane: Tensor, tops: np.ndarray, lefts: np.ndarray) -> Tensor:
        """Sum the rows of each block, and then its columns."""
        return self._sum_row_ranges(self._sum_row_ranges(plane, tops).T, lefts).T

    def create_convolution(self, weight: np.ndarray, bias: np.ndarray) -> ConvolutionFunction:
        """Upload the parameters, and return a function that convolves in float32, without autocast or TF32."""
        weight_tensor = self.from_numpy(weight).contiguous(memory_format=torch.channels_last)
        bias_tensor = self.from_numpy(bias)
        has_autocast = torch.amp.is_autocast_available(self.device.type)

        def convolve_rows(rows: Tensor) -> Tensor:
            with torch.autocast(self.device.type, enabled=False) if has_autocast else nullcontext():
                # `conv2d` reads TF32 from a global setting, which is on by default and also applies to the model.
                output = torch._convolution(
                    rows.movedim(-1, 1),
                    weight_tensor,
                    bias_tensor,
                    stride=(1, 1),
                    padding=(0, 1),
                    dilation=(1, 1),
                    transposed=False,
                    output_padding=(0, 0),
                    groups=1,
                    benchmark=False,
                    deterministic=True,
                    cudnn_enabled=torch.backends.cudnn.enabled,
                    allow_tf32=False,
                )
            return output.relu_().movedim(1, -1)

        return convolve_rows

    def sum_channel_squares(self, features: Tensor) -> Tensor:
        """Return the squared norms along the last axis, which needs no copy of `features`."""
        return torch.linalg.vector_norm(features, dim=-1).square()

    def _sum_row_ranges(self, plane: Tensor, starts: np.ndarray) -> Tensor:
        """Return the sum of the rows from each of `starts` to the next. A row of zeros pads the shorter ranges."""
        stops = np.append(starts[1:], len(plane))
        row_indices = starts[:, None] + np.arange((stops - starts).max())
        row_indices[row_indices >= stops[:, None]] = len(plane)
        padded_plane = functional.pad(plane, [0, 0, 0, 1])
        rows = padded_plane.index_select(0, self.from_numpy(row_indices.ravel()))
        return rows.unflatten(0, row_indices.shape).sum(1)


@dataclass(frozen=True)
class DeviceReference(Reference):
    """A pair whose normalized frames are tensors on a device.

    Attributes:
        backend: The backend of that device.
        staged_frames: By column name, the host tensors that are uploaded. Integers are raw values.
    """

    backend: TorchBackend = field(kw_only=True)
    staged_frames: Mapping[str, Tensor] = field(kw_only=True)

    @classmethod
    def from_reference(cls, reference: Reference, backend: TorchBackend) -> "DeviceReference":
        """Stage the frames of `reference`. It queues no work on the device, so any thread may."""
        pairs = reference.pairs
        staged_frames = {}
        for column in filter(pairs.has_column, ("lq", "gt")):
            frame = reference.read_raw_values(column)
            if frame.dtype == np.uint16:
                frame = frame.view(np.int16)  # torch supports few operations on uint16.
            elif frame.dtype != np.uint8:
                frame = reference.read_normalized(column)
            staged_frames[column] = backend.stage_array(frame)
        return cls(pairs, reference.row, reference.stored_frames, backend=backend, staged_frames=staged_frames)

    def read_normalized(self, column: str) -> Tensor:
        """Upload the frame "lq" or "gt", and return it as float32 in 0..1."""
        frame = self.backend.upload_tensor(self.staged_frames[column])
        if frame.is_floating_point():
            return frame
        table = _compute_normalization_table(self.pairs.encodings[self.row], len(frame), frame.element_size())
        indices = frame.flatten(1).long()
        indices &= table.shape[1] - 1  # Reverts the sign extension of int16.
        return self.backend.from_numpy(table).gather(1, indices).view(frame.shape)


@lru_cache(maxsize=8)
def _compute_normalization_table(encoding: Encoding, channel_count: int, bytes_per_value: int) -> np.ndarray:
    """Return the normalized value of every unsigned integer, in one row per channel.

    A device's division may differ from NumPy's in the last bit, which a protocol that truncates would amplify to 1/255.
    """
    raw_values = np.arange(256**bytes_per_value, dtype=f"u{bytes_per_value}")
    return encoding.normalize(np.tile(raw_values, (channel_count, 1, 1)))[:, 0]
