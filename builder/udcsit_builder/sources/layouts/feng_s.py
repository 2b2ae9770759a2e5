"""The layout of Feng-S: HDR scenes and a PSF. The download has no inputs, so missing inputs are computed."""

from dataclasses import dataclass
from functools import lru_cache

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.manifest import Credit
from udcsit_datasets.image.filters import Convolver

from ..model import Frame, FrameHeader, FrameReader, SourceFile, SourcePair
from ..pairing import index_files
from ..readers.dispatch import ReadOptions
from ..readers.npy import NpyReader

HDR_WHITE_LEVEL = 500.0
HDR_ENCODING = Encoding((0.0,) * 3, HDR_WHITE_LEVEL, tone_map="reinhard", gamma=1.0)
CREDIT = Credit(
    name="Feng-S",
    authors="Ruicheng Feng, Chongyi Li, Huaijin Chen, Shuai Li, Chen Change Loy and Jinwei Gu",
    license="research use only",
    rehostable=False,
    url="https://github.com/jnjaby/DISCNet",
    simulated=True,
)


def create_hdr_reader(file: SourceFile) -> NpyReader:
    """Return a reader for an array file of linear HDR values in Feng-S's encoding."""
    return NpyReader(file, "float32", HDR_ENCODING)


@dataclass(frozen=True)
class ConvolvedFile:
    """A reader that computes an input by convolving its GT with a PSF."""

    gt: NpyReader
    psf: SourceFile

    @property
    def source_file(self) -> SourceFile:
        """The GT's file."""
        return self.gt.source_file

    def read_header(self) -> FrameHeader:
        """Return the GT's shape and dtype, which the input shares."""
        return self.gt.read_header()

    def read_frame(self) -> Frame:
        """Return the convolved GT, clipped to the white level."""
        scene, encoding = self.gt.read_frame()
        convolver = _load_convolver(self.psf, scene.shape)
        pixels = abs(convolver(scene))
        return Frame(pixels.clip(0, HDR_WHITE_LEVEL), encoding)


@lru_cache(maxsize=2)
def _load_convolver(psf: SourceFile, frame_shape: tuple[int, int, int]) -> Convolver:
    kernel = create_hdr_reader(psf).read_frame().pixels
    return Convolver(kernel, frame_shape[1:])


def find_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    """Return the Feng-S pairs among `files` for the PSF `options.psf`, or none if they have another layout."""
    arrays = [file for file in files if file.suffix == ".npy"]
    if not any("synthetic_data" in file.casefolded_directory or "zte_new" in file.name.casefold() for file in arrays):
        return []
    gts = index_files(filter(_is_synthetic_gt, arrays))
    if not gts:
        return []
    inputs = index_files(file for file in arrays if f"zte_new_{options.psf}" in file.casefolded_directory)
    psf = next((file for file in arrays if file.stem.casefold() == f"zte_new_psf_{options.psf}"), None)

    pairs = []
    for key, gt in gts.items():
        lq_reader: FrameReader
        if key in inputs:
            lq_reader = create_hdr_reader(inputs[key])
        elif psf:
            lq_reader = ConvolvedFile(create_hdr_reader(gt), psf)
        else:
            raise gt.make_error(
                f"its Feng-S input needs PSF/ZTE_new/ZTE_new_psf_{options.psf}.npy; "
                "build from the directory that contains both synthetic_data and PSF"
            )
        pair = SourcePair(
            id=gt.stem,
            split=key.split,
            lq=lq_reader,
            gt=create_hdr_reader(gt),
            is_aligned=True,
            credits=(CREDIT,),
            psf=None if key in inputs else psf,
        )
        pairs.append(pair)
    return pairs


def _is_synthetic_gt(file: SourceFile) -> bool:
    return "gt" in file.casefolded_directory and "real_data" not in file.casefolded_directory
