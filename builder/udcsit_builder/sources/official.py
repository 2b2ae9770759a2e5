"""Identification of UDC-SIT's official pairs, whose layout other datasets also use."""

from collections.abc import Iterable
from dataclasses import replace

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.manifest import Credit
from udcsit_datasets.image.bayer import UDCSIT_CELL

from .model import SourceFile, SourcePair
from .names import normalize_word
from .tables.annotations import AnnotationRecord

OFFICIAL_SHAPE = (4, 1792, 1280)
OFFICIAL_ENCODING = replace(Encoding.create_default(4), bayer_cell=UDCSIT_CELL, orientation=2)
"""The official arrays are the transpose of the sensor, so their orientation is mirrored."""
OFFICIAL_ANNOTATION_FILENAME = "annotation_udc_sit.csv"
UDCSIT_CREDIT = Credit(
    name="UDC-SIT",
    authors="Thunder Research Group, Seoul National University",
    license="cc-by-nc-sa-4.0",
    rehostable=True,
    url="https://github.com/mcrl/UDC-SIT",
    citation="""@inproceedings{ahn2023udcsit,
  title = {{UDC-SIT}: A Real-World Dataset for Under-Display Cameras},
  author = {Ahn, Kyusu and Ko, Byeonghyun and Lee, HyunGyu and Park, Chanwoo and Lee, Jaejin},
  booktitle = {Advances in Neural Information Processing Systems, Datasets and Benchmarks Track},
  year = {2023}
}""",
)
_CANDIDATE_IDS = frozenset(map(str, range(1, 2893)))
"""A superset of the 2,340 official ids."""
_OFFICIAL_IDS_DIGEST = "a7bfd8197358fac227a937c3fb1e0917"


def is_official_annotation_file(filename: str, records: Iterable[AnnotationRecord]) -> bool:
    """Return whether an annotation file is UDC-SIT's, by its original name or, if it was renamed, by its ids."""
    if normalize_word(filename).startswith("annotationudcsit"):
        return True
    ids = sorted(record.key for record in records)
    return compute_digest(ids) == _OFFICIAL_IDS_DIGEST


def is_official_archive(members: Iterable[SourceFile]) -> bool:
    """Return whether an archive has the top-level directory UDC-SIT."""
    return any(": UDC-SIT/" in member.location for member in members)


def has_official_shape_and_id(pair: SourcePair) -> bool:
    """Return whether `pair` could be official: its id is in the range, and its input is an array of that shape."""
    if pair.id not in _CANDIDATE_IDS or pair.is_aligned or pair.lq.source_file.suffix != ".npy":
        return False
    try:
        return pair.lq.read_header().shape == OFFICIAL_SHAPE
    except UdcsitError:  # an annotation file may drop the pair; otherwise the error is raised when the file is needed
        return False
