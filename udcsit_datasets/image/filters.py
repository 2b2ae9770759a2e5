"""Resampling, smoothing and convolution, for the aligner, the flare maps and the simulator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np

SATURATION_THRESHOLD = 0.97
"""A value counts as saturated from this fraction of the white level, in the maps and in the simulators."""


class _OpenCvThreadLimit:
    """A reference-counted limit on OpenCV's thread count, which is one setting for the whole process.

    Callers on different threads may release it in any order, so only the first saves the setting and only the last
    restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_thread_count = 1

    def acquire(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._original_thread_count = cv2.getNumThreads()
                self._set_thread_count(1)
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._set_thread_count(self._original_thread_count)

    @staticmethod
    def _set_thread_count(thread_count: int) -> None:
        # OpenCV reports a setting of 0 (threading disabled) as 1, so writing 1 back would change it.
        if cv2.getNumThreads() != thread_count:
            cv2.setNumThreads(thread_count)


_OPENCV_THREAD_LIMIT = _OpenCvThreadLimit()


@contextmanager
def disable_opencv_threading() -> Iterator[None]:
    """Limit OpenCV to one thread, and restore its setting when the last overlapping use exits.

    Use it around work that already runs a thread on every core, where OpenCV's threads would oversubscribe the CPU.
    """
    _OPENCV_THREAD_LIMIT.acquire()
    try:
        yield
    finally:
        _OPENCV_THREAD_LIMIT.release()


def bin_pixels(plane: np.ndarray, factor: int) -> np.ndarray:
    """Return the means of `factor`×`factor` blocks, discarding incomplete ones. `factor` is a power of two."""
    while factor > 1:  # OpenCV is several times faster at halving than at any other ratio.
        height, width = plane.shape[0] // 2, plane.shape[1] // 2
        plane = cv2.resize(plane[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        factor //= 2
    return plane


def compute_bin_factor(shape: tuple[int, ...], max_side: int) -> int:
    """Return the smallest power of two that bins the last two axes of `shape` to at most `max_side`.

    The factor is smaller if the shorter axis would otherwise be binned to fewer than 8 pixels.
    """
    factor = 1
    while max(shape[-2:]) > max_side * factor and min(shape[-2:]) >= 16 * factor:
        factor *= 2
    return factor


def resize_plane(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `plane` to the (height, width) `shape`: by area averaging, or bicubically if the height increases."""
    interpolation = cv2.INTER_AREA if shape[0] <= plane.shape[0] else cv2.INTER_CUBIC
    return cv2.resize(plane, (shape[1], shape[0]), interpolation=interpolation)


def apply_gaussian_blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur whose kernel is truncated at 2.5 `sigma`."""
    kernel_size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (kernel_size, kernel_size), sigma)


def compute_local_mean(plane: np.ndarray, window_size: int) -> np.ndarray:
    """Return the mean of the `window_size`×`window_size` window around each pixel."""
    return cv2.blur(plane, (window_size, window_size))


def apply_soft_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Map `values` linearly from 0, at 0.5 × `threshold` or less, to 1, at 1.5 × `threshold` or more."""
    return (values / threshold - 0.5).clip(0, 1)


class Convolver:
    """Linear convolution of (C, H, W) frames with a point spread function, as Feng-S defines it.

    The (C, h, w) `kernel` has its origin at (h // 2, w // 2), `frame_size` is (H, W), and values outside the frame are
    zero. The kernel's spectrum is computed once. The FFTs are only as large as the output crop needs, because the
    circular wrap-around falls outside that crop.
    """

    def __init__(self, kernel: np.ndarray, frame_size: tuple[int, ...]) -> None:
        from scipy import fft

        self._crop = []
        self._fft_size = []
        for kernel_length, frame_length in zip(kernel.shape[1:], frame_size, strict=True):
            start = kernel_length // 2
            stop = start + frame_length
            self._crop.append(slice(start, stop))
            self._fft_size.append(fft.next_fast_len(max(stop, kernel_length), real=True))
        self._kernel_spectra = fft.rfft2(kernel.astype(np.float32), self._fft_size)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Return the convolved frame as float32. The kernel's channels repeat if the frame has more."""
        from scipy import fft

        fft_height, fft_width = self._fft_size
        rows, columns = self._crop
        output = np.empty(frame.shape, np.float32)
        for index, plane in enumerate(frame):
            # Transforming one axis at a time skips the rows that are all padding, and those outside the crop.
            spectrum = fft.fft(fft.rfft(plane, fft_width), fft_height, axis=0, overwrite_x=True)
            spectrum *= self._kernel_spectra[index % len(self._kernel_spectra)]
            row_spectra = fft.ifft(spectrum, axis=0, overwrite_x=True)[rows]
            output[index] = fft.irfft(row_spectra, fft_width)[:, columns]
        return output
