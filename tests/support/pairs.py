"""Generators of pairs, source directories and download archives, and helpers that read built datasets."""

import io
import subprocess
import sys
import tarfile

import numpy as np
from scipy import ndimage

from udcsit_datasets import load_dataset

SIZE = (96, 80)
ANNOTATION_HEADER = "Filename,Dataset,Indoor/Outdoor,Day/Night,Glare,Shimmer,Streak,LightSource"
_MAX_SHIFT = 40


def generate_scene(seed, size=SIZE):
    """Return a (4, H, W) float frame with detail at every scale."""
    rng = np.random.default_rng(seed)
    texture = sum(sigma * ndimage.gaussian_filter(rng.standard_normal(size), sigma) for sigma in (1, 3, 8))
    channel_gains = np.array([1, 0.55, 0.6, 1])[:, None, None]
    return (300 + 110 * texture / texture.std()).clip(20, 900) * channel_gains


def make_pair(seed, size=SIZE, shift=(0, 0)):
    """Return (gt, lq) as uint16, with lq displaced by `shift`.

    If `seed` is a multiple of 3, lq has a blob of flare. If it is a multiple of 12, lq also has a streak at row 200,
    which only a large enough `size` includes.
    """
    height, width = size
    dy, dx = shift
    scene = generate_scene(seed, (height + 2 * _MAX_SHIFT, width + 2 * _MAX_SHIFT))
    gt = scene[:, _MAX_SHIFT:, _MAX_SHIFT:][:, :height, :width]
    shifted_gt = scene[:, _MAX_SHIFT - dy :, _MAX_SHIFT - dx :][:, :height, :width]
    lq = 0.6 * shifted_gt + 30
    y, x = np.indices(size)
    if seed % 3 == 0:
        lq += 400 * np.exp(-((y - 25) ** 2 + (x - 55) ** 2) / 200)
    if seed % 12 == 0:
        lq += 200 * np.exp(-(((y - 200) / 2) ** 2))
    rng = np.random.default_rng(seed)
    return tuple(np.rint(frame + rng.normal(0, 2, frame.shape)).clip(0, 1023).astype(np.uint16) for frame in (gt, lq))


def make_deterministic_pair(channel_count, white_level):
    """Return a GT's raw values and a prediction that exceeds the range 0..1.

    Both come from integer arithmetic and no random generator, so no library version changes them.
    """
    c, y, x = np.indices((channel_count, 48, 56))
    gt = (white_level // 10 + (7 * x * (c + 1) + y * y + 31 * (x // 8 + y // 6) ** 2) % (white_level * 3 // 4)).astype(
        np.uint16
    )
    noise = (x * 7919 + y * 104729 + c * 1299709 + x * y * 31) % 101 - 50
    prediction = (gt / white_level * 1.3 - 0.15 + noise / 1000).astype(np.float32)
    return gt, prediction


def _get_split_name(pair_number):
    if pair_number <= 40:
        return "training"
    if pair_number <= 46:
        return "validation"
    return "test"


def make_annotation_row(pair_number):
    """Return a row of the official annotation file, in the column order of `ANNOTATION_HEADER`."""
    environment = 3 if pair_number % 5 == 0 else 1
    time_of_day = 1 + pair_number % 3
    glare = pair_number % 2
    shimmer = 1
    streak = int(pair_number % 4 == 0)
    light_source = pair_number % 4
    return [pair_number, _get_split_name(pair_number), environment, time_of_day, glare, shimmer, streak, light_source]


def _encode_annotation_file(rows):
    lines = [ANNOTATION_HEADER, *(",".join(map(str, row)) for row in rows)]
    return "\r\n".join(lines).encode("utf-8-sig")


def write_annotation_file(path, rows):
    """Write `rows` in the format of the official annotation file, and return `path`."""
    path.write_bytes(_encode_annotation_file(rows))
    return path


def write_lines(path, *lines):
    path.write_text("\n".join(lines))
    return path


def _convert_to_official_layout(frame):
    return frame.transpose(1, 2, 0).astype(np.float32, order="C")


def save_frame(path, frame):
    """Save a (C, H, W) frame in the layout of the official .npy files: (H, W, C) float32."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, _convert_to_official_layout(frame))


def make_source(directory, pairs, size=SIZE, make_annotation=None):
    """Write pairs to `directory`/GT and `directory`/input, and return their (gt, lq) frames by id.

    `pairs` maps ids to (gt, lq), or lists integers that are both the ids and the seeds of generated pairs.
    `make_annotation` maps such an integer to its row of `directory`/labels.csv.
    """
    if not isinstance(pairs, dict):
        pairs = {str(number): make_pair(number, size) for number in pairs}
    for pair_id, (gt, lq) in pairs.items():
        save_frame(directory / "GT" / f"{pair_id}.npy", gt)
        save_frame(directory / "input" / f"{pair_id}.npy", lq)
    if make_annotation:
        write_annotation_file(directory / "labels.csv", [make_annotation(int(pair_id)) for pair_id in pairs])
    return pairs


def _encode_frame_members(pairs):
    """Yield (name, content) of the pairs' .npy files, in the member order of the official archive."""
    for split in ("validation", "training"):
        split_ids = [pair_id for pair_id in pairs if _get_split_name(int(pair_id)) == split]
        for role_index, role in enumerate(("GT", "input")):
            for pair_id in sorted(split_ids, key=lambda pair_id: pair_id[::-1], reverse=role == "input"):
                buffer = io.BytesIO()
                np.save(buffer, _convert_to_official_layout(pairs[pair_id][role_index]))
                yield f"UDC-SIT/{split}/{role}/{pair_id}.npy", buffer.getvalue()


def _encode_tar_gz(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def make_download(directory, pair_numbers=(*range(1, 7), 41, 42), slice_count=1, size=SIZE, extra_members=()):
    """Write a small version of the official archive, and return the paths of its slices and its pairs by id.

    `extra_members` lists additional members as (name, content).
    """
    pairs = {str(number): make_pair(number, size) for number in pair_numbers}
    members = [
        *_encode_frame_members(pairs),
        *extra_members,
        ("UDC-SIT/README.md", b"text"),
        ("UDC-SIT/annotation_udc_sit.csv", _encode_annotation_file(map(make_annotation_row, range(1, 49)))),
    ]
    archive_bytes = np.frombuffer(_encode_tar_gz(members), np.uint8)
    directory.mkdir(parents=True, exist_ok=True)
    slice_paths = [directory / f"UDC-SIT-{index + 1}.tar.gz" for index in range(slice_count)]
    for path, slice_bytes in zip(slice_paths, np.array_split(archive_bytes, slice_count), strict=True):
        path.write_bytes(slice_bytes.tobytes())
    return slice_paths, pairs


def read_directory(directory):
    """Return the bytes of every file by relative path, except under hidden top-level names."""
    paths = {str(path.relative_to(directory)): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(".")}


def read_stored_columns(directory, *columns):
    """Return each pair's values of `columns` by "split/id": a tuple, or the value itself for a single column."""
    values_by_pair = {}
    for split, metadata_table in load_dataset(directory, "annotations").items():
        for row in metadata_table.with_format(None).select_columns(["id", *columns]):
            values = tuple(row[column] for column in columns)
            values_by_pair[f"{split}/{row['id']}"] = values[0] if len(columns) == 1 else values
    return values_by_pair


def assert_contains_pairs(ds, pairs):
    """Assert that the splits of `ds` together contain exactly `pairs`, with equal pixels and dtype."""
    rows = {row["id"]: row for split in ds.values() for row in split.with_format("numpy", dtype=None)}
    assert rows.keys() == pairs.keys()
    for pair_id, (gt, lq) in pairs.items():
        np.testing.assert_array_equal(rows[pair_id]["gt"], gt, strict=True)
        np.testing.assert_array_equal(rows[pair_id]["lq"], lq, strict=True)


def run_python(*arguments, **options):
    """Run Python in a subprocess, assert that it succeeds, and return its stdout."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
