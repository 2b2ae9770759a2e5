"""The scores that the UDC-SIT paper reports, and the validation that a run is comparable with them."""

from ..errors import UdcsitError
from .reports import ALL_GROUP, UNKNOWN_SOURCE
from .runs import Run

PAPER = 'Ahn et al., "UDC-SIT: A Real-World Dataset for Under-Display Cameras"'
UNKNOWN_PROTOCOL = "not stated"
PUBLISHED_PROTOCOLS = {
    "Input": UNKNOWN_PROTOCOL,
    "DISCNet": "discnet",
    "UDC-UNet": "udc-unet",
    "Uformer-T": "uformer",
    "ECFNet": "ecfnet",
    "SRGAN": "srgan",
}
"""The protocol of each published method, in the order of the values below."""

type PublishedScores = dict[str, dict[str, tuple[float, ...]]]
"""The value of each published method, by group and metric."""

UDC_SIT_SCORES: PublishedScores = {
    ALL_GROUP: {
        "psnr": (21.03, 26.32, 27.44, 27.28, 28.22, 24.70),
        "ssim": (0.7330, 0.8457, 0.8637, 0.8594, 0.9002, 0.8195),
    },
    "Indoor": {
        "psnr": (21.17, 26.63, 27.79, 27.58, 28.64, 25.06),
        "ssim": (0.7437, 0.8535, 0.8715, 0.8680, 0.9058, 0.8311),
    },
    "Outdoor": {
        "psnr": (20.53, 25.18, 26.13, 26.15, 26.66, 23.37),
        "ssim": (0.6924, 0.8163, 0.8346, 0.8272, 0.8795, 0.7761),
    },
    "Day": {
        "psnr": (21.54, 26.23, 27.28, 27.47, 28.17, 24.67),
        "ssim": (0.7689, 0.8669, 0.8857, 0.8823, 0.9152, 0.8408),
    },
    "Night": {
        "psnr": (19.63, 25.32, 26.62, 25.99, 27.06, 23.62),
        "ssim": (0.6012, 0.7436, 0.7633, 0.7536, 0.8485, 0.7016),
    },
    "Sunlight": {
        "psnr": (20.48, 24.49, 25.52, 25.62, 26.22, 22.72),
        "ssim": (0.7488, 0.8475, 0.8670, 0.8637, 0.8966, 0.8147),
    },
    "Artificial light": {
        "psnr": (20.37, 26.40, 27.67, 27.19, 28.37, 24.72),
        "ssim": (0.7026, 0.8279, 0.8459, 0.8401, 0.8895, 0.8022),
    },
    "No light": {
        "psnr": (22.43, 26.22, 26.52, 27.18, 27.52, 24.95),
        "ssim": (0.7180, 0.8521, 0.8645, 0.8623, 0.8893, 0.8103),
    },
    "Glare": {
        "psnr": (20.91, 26.37, 27.57, 27.29, 28.32, 24.71),
        "ssim": (0.7351, 0.8456, 0.8643, 0.8598, 0.9024, 0.8211),
    },
    "Shimmer": {
        "psnr": (20.67, 26.41, 27.62, 27.33, 28.42, 24.73),
        "ssim": (0.7301, 0.8413, 0.8601, 0.8557, 0.9000, 0.8181),
    },
    "Streak": {
        "psnr": (20.20, 26.05, 27.27, 26.83, 28.04, 24.30),
        "ssim": (0.7109, 0.8266, 0.8465, 0.8400, 0.8897, 0.8026),
    },
}
"""Table 4 for all pairs, and Table C.1 for the other groups."""
FENG_S_SCORES: PublishedScores = {
    ALL_GROUP: {
        "psnr": (26.08, 43.27, 49.37, 42.47, 52.17, 32.35),
        "ssim": (0.8561, 0.9877, 0.9933, 0.9844, 0.9958, 0.9538),
    },
}
"""Table 4. These models were trained on Feng-S."""

_TEST_FRAME_SHAPE = (4, 1792, 1280)
_TEST_PAIR_COUNTS = {
    ALL_GROUP: 238,
    "Indoor": 188,
    "Outdoor": 50,
    "Day": 112,
    "Night": 15,
    "Sunlight": 29,
    "Artificial light": 119,
    "No light": 23,
    "Glare": 215,
    "Shimmer": 181,
    "Streak": 103,
}
"""The size of each group in the official test split. The validation split also has 238 pairs, but other labels."""


def get_table_name(group: str) -> str:
    """Return the paper's table that has the scores of `group`."""
    return "Table 4" if group == ALL_GROUP else "Table C.1"


def validate_official_test_split(run: Run) -> None:
    """Raise UdcsitError unless `run` was scored on the whole official test split of UDC-SIT."""
    if cause := _find_mismatch(run):
        raise UdcsitError(
            f"{run.source}: {cause}. The published scores are comparable only on the whole official test split of "
            "UDC-SIT; score that split, or omit --published"
        )


def _find_mismatch(run: Run) -> str | None:
    """Return the first difference between the run's pairs and the official test split, if there is one."""
    file = run.file
    if file.revision == UNKNOWN_SOURCE:
        return "its pairs are not a complete, unchanged split of a known revision"
    if file.split != "test":
        return f"its split is {file.split}"
    for group, expected_count in _TEST_PAIR_COUNTS.items():
        count = max((mean.count for mean in run.means.get(group, {}).values()), default=0)
        if count != expected_count:
            label = "" if group == ALL_GROUP else f" labelled {group}"
            return f"it has {count} pairs{label} instead of {expected_count}"
    if file.simulated is None:
        return "it does not record whether its inputs are simulated, because an earlier version wrote it"
    if file.simulated:
        return "its inputs are simulated"
    if file.frame_shape != _TEST_FRAME_SHAPE:
        return f"its frames do not have the shape {_TEST_FRAME_SHAPE}"
    return None
