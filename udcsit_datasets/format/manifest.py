"""The models of `manifest.json`, which lists a dataset's shards, pairs, origins and annotations.

The field names are stored and hashed into the revision id, so they cannot be renamed.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from ..errors import DatasetNotFoundError, UdcsitError, validate_choice
from ..labels import LABELS
from .scene_column import SCENE_COLUMN
from .versions import FORMAT_VERSION, FormatSpec, get_format_spec

MANIFEST_FILENAME = "manifest.json"
CARD_FILENAME = "README.md"
# `datasets.load_from_disk` reads these three files. Each split's directory has the last two.
DATASET_DICT_FILENAME = "dataset_dict.json"
STATE_FILENAME = "state.json"
INFO_FILENAME = "dataset_info.json"
WORK_DIRECTORY_NAME = ".udcsit"
"""The builder's hidden directory inside a dataset."""

PAIRS_CONFIG = "default"
ANNOTATIONS_CONFIG = "annotations"
PREVIEW_CONFIG = "preview"
CONFIGS = (PAIRS_CONFIG, ANNOTATIONS_CONFIG, PREVIEW_CONFIG)

SPLITS = ("train", "validation", "test")
SplitLiteral = Literal["train", "validation", "test"]
SplitName = Annotated[str, pydantic.Field(pattern="^(train|validation|test)$")]

MAPS_VERSION_KEY = "maps_version"
"""The key of `Manifest.maps_version` in `Manifest.settings`."""

UNKNOWN_LICENSE = "unknown"
DOWNLOAD_INSTRUCTIONS = (
    "Get UDC-SIT from its authors (https://github.com/mcrl/UDC-SIT) and run "
    "`udcsit build UDC-SIT-*.tar.gz`, or try `udcsit demo`, which needs no download."
)

type AnnotationValue = bool | int | str | tuple[int, int] | None
"""A value in an annotation file's "split", "scene", "drop", "shift" or label column."""
_ANNOTATION_TYPES = {SCENE_COLUMN: str, "drop": bool, "shift": tuple}


class Shard(pydantic.BaseModel, frozen=True):
    """One Arrow file, with its hash, size in bytes and row count."""

    # The pattern prevents a downloaded manifest from naming a file outside the dataset's directory.
    path: str = pydantic.Field(pattern=r"^[a-z]+/[a-z0-9-]+\.arrow$")
    sha256: str = pydantic.Field(pattern=r"^[0-9a-f]{64}$")
    size: pydantic.PositiveInt
    rows: pydantic.PositiveInt


class Split(pydantic.BaseModel, frozen=True):
    """The frame format and the shards of one split."""

    shape: tuple[pydantic.PositiveInt, pydantic.PositiveInt, pydantic.PositiveInt]
    dtype: str = pydantic.Field(pattern="^(uint8|uint16|float32)$")
    has_gt: bool
    has_mask: bool
    compact: bool = False
    content: str = ""
    """A digest of the ids, pixels, levels, labels and scenes, which identifies the split in a score."""
    shards: list[Shard] = pydantic.Field(min_length=1)
    annotations: Shard
    preview: Shard

    @pydantic.model_validator(mode="after")
    def _validate_row_counts(self) -> "Split":
        row_count = sum(shard.rows for shard in self.shards)
        if not row_count == self.annotations.rows == self.preview.rows:
            raise ValueError(
                f"`shards` has {row_count} rows, `annotations` has {self.annotations.rows} "
                f"and `preview` has {self.preview.rows}"
            )
        return self

    @property
    def row_count(self) -> int:
        """The number of stored pairs."""
        return self.annotations.rows

    def get_row_locations(self) -> list[tuple[Shard, int]]:
        """Return each row's shard and its index in that shard."""
        return [(shard, index) for shard in self.shards for index in range(shard.rows)]

    def get_shards(self, config: str) -> list[Shard]:
        """Return the shards of one of `CONFIGS`."""
        shards_by_config = {
            PAIRS_CONFIG: self.shards,
            ANNOTATIONS_CONFIG: [self.annotations],
            PREVIEW_CONFIG: [self.preview],
        }
        return shards_by_config[config]


class Credit(pydantic.BaseModel, frozen=True):
    """The authors and licence of a group of pairs. The dataset card shows it.

    Attributes:
        name: The name of the group.
        authors: The people or the organization that captured the pairs.
        license: A licence identifier, such as "cc-by-4.0".
        rehostable: Whether the pairs may be published to a public repo.
        url: The URL of the pairs' source.
        citation: The text to cite.
        simulated: Whether the inputs were computed rather than photographed.

    Example:
        >>> credit = Credit(name="Our halls", authors="Our lab", license="cc-by-4.0", rehostable=True)
        >>> build("captures", "credited", credit=credit).manifest.license
        'cc-by-4.0'
    """

    name: str
    authors: str
    license: str
    rehostable: bool
    url: str = ""
    citation: str = ""
    simulated: bool = False


def join_licenses(credits_by_origin: Iterable[Iterable[Credit]]) -> str:
    """Join the distinct licences of several origins with "; ".

    An origin without a licence adds "unknown", since the licence of another origin does not cover it.
    """
    licenses = []
    for credits in credits_by_origin:
        stated_licenses = [credit.license for credit in credits if credit.license]
        licenses.extend(stated_licenses or [UNKNOWN_LICENSE])
    return "; ".join(dict.fromkeys(licenses))


class Subset(pydantic.BaseModel, frozen=True):
    """The larger dataset from which a dataset's pairs were selected.

    Attributes:
        of: The name of the larger dataset.
        pairs: The pair count of the larger dataset.
        chosen_by: The options that selected the pairs.
    """

    of: str
    pairs: int
    chosen_by: str

    def __str__(self) -> str:
        return f"A subset of the {self.pairs:,} pairs of {self.of}, chosen by {self.chosen_by}."


class LeftOut(pydantic.BaseModel, frozen=True):
    """An excluded pair, which the dataset records but does not store.

    Attributes:
        id: The pair's id.
        split: The split that the pair is assigned to.
        reason: The exclusion reason.
    """

    id: str
    split: SplitName
    reason: str


class Override(pydantic.BaseModel, frozen=True):
    """A user's override of a pair's alignment."""

    id: str
    split: SplitName
    shift: tuple[int, int] | None
    """None drops the pair."""


class _SettingTypes(pydantic.BaseModel, strict=True):
    """The JSON type of each setting. The defaults only make the settings optional, and are never read."""

    dtype: str = ""
    white_level: float | None = None
    black_level: list[float] | None = None
    planes: str | None = None
    psf: float = 0
    mirrored: bool = False
    align: str = ""
    crop: list[int] | None = pydantic.Field(None, min_length=2, max_length=2)
    max_shift: float = 0
    warp: str = ""
    weights: list[float] = pydantic.Field([], min_length=3, max_length=3)
    max_rotation: float = 0
    needs_shifts: bool = False
    simulation: dict[str, str | float | bool | None] = {}
    maps_version: pydantic.PositiveInt = 1


def _validate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Validate the types and return `settings` unchanged, since their exact form is hashed into the revision id."""
    _SettingTypes.model_validate(settings)
    return settings


def _validate_annotation_values(values: dict[str, AnnotationValue]) -> dict[str, AnnotationValue]:
    """Validate that each value is None or valid for its column, and return `values` unchanged."""
    for column, value in values.items():
        if column in LABELS:
            is_valid = value in range(len(LABELS[column]))
        elif column == "split":
            is_valid = value in SPLITS
        else:
            is_valid = isinstance(value, _ANNOTATION_TYPES.get(column, object))
        if value is not None and not is_valid:
            raise ValueError(f"{column}={value!r} is not valid")
    return values


SettingsRecord = Annotated[dict[str, Any], pydantic.AfterValidator(_validate_settings)]


class OriginRecord(pydantic.BaseModel, frozen=True):
    """The credits, settings and row algorithm version that a group of pairs has in common."""

    credits: list[Credit]
    settings: SettingsRecord
    recipe: int
    """The version of the row algorithm."""


class StoredAnnotation(pydantic.BaseModel, frozen=True):
    """The values that annotation files have set for one id."""

    id: str
    cells: Annotated[dict[str, AnnotationValue], pydantic.AfterValidator(_validate_annotation_values)]
    """The current value of each column."""
    overruled: dict[str, tuple[AnnotationValue, ...]]
    """For each column that an override set, the values that it replaced."""


class PairRecord(StoredAnnotation, frozen=True):
    """A stored or excluded pair."""

    split: SplitName
    origin: int
    """An index into `Manifest.origins`."""
    source_hash: str
    """The hash of the pair's source files. Empty if it is unknown."""
    content: str = ""
    """A digest of the pixels and levels, which verifies a repaired row. Empty if the pair is excluded."""


class _ManifestHeader(pydantic.BaseModel, frozen=True):
    """The fields that every format version has, including future ones."""

    format: Literal["udcsit"]
    format_version: pydantic.PositiveInt


class Manifest(_ManifestHeader, frozen=True):
    """The content of `manifest.json`."""

    format: Literal["udcsit"] = "udcsit"
    format_version: pydantic.PositiveInt = FORMAT_VERSION
    license: str
    credits: list[Credit]
    settings: SettingsRecord
    splits: dict[SplitName, Split] = pydantic.Field(min_length=1)
    left_out: list[LeftOut]
    """The excluded pairs."""
    overrides: list[Override]
    origins: list[OriginRecord] = []
    pairs: list[PairRecord] = []
    awaited: list[StoredAnnotation] = []
    """The pending annotations, whose ids have no files yet."""
    subsets: list[Subset] = []
    unseen_scenes: list[str] | None = None
    """The scenes that the train split lacks. None if the scene of any training pair is unknown."""

    @pydantic.model_validator(mode="after")
    def _validate_origin_indices(self) -> "Manifest":
        origin_count = len(self.origins)
        for pair in self.pairs:
            if not 0 <= pair.origin < origin_count:
                raise ValueError(f"pair {pair.id} has origin={pair.origin}, but `origins` has {origin_count} items")
        return self

    @pydantic.model_validator(mode="after")
    def _validate_pair_counts(self) -> "Manifest":
        if not self.format_spec.has_pair_records:
            return self
        stored_keys = {(pair.split, pair.id) for pair in self.pairs} - self._get_excluded_keys()
        pair_counts = Counter(split for split, _ in stored_keys)
        row_counts = {name: split.row_count for name, split in self.splits.items()}
        if pair_counts != row_counts:
            raise ValueError(f"`pairs` lists the stored pairs {dict(pair_counts)}, and `splits` the rows {row_counts}")
        return self

    @classmethod
    def from_directory(cls, directory: Path) -> "Manifest":
        """Read and validate the manifest in `directory`.

        Raises:
            DatasetNotFoundError: If `directory` has no manifest.
            UdcsitError: If the manifest is not valid, or its format version is newer than this package's.
        """
        path = directory / MANIFEST_FILENAME
        if not path.is_file():
            raise DatasetNotFoundError(f"{directory}: {_explain_missing_manifest(directory)}")
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls, content: bytes, path: Path | str) -> "Manifest":
        """Parse and validate a manifest. `path` is its location, for error messages."""
        try:
            version = _ManifestHeader.model_validate_json(content).format_version
            if version > FORMAT_VERSION:
                raise UdcsitError(
                    f"{path}: format version {version} is newer than this package's "
                    f"({FORMAT_VERSION}); upgrade udcsit-datasets"
                )
            return cls.model_validate_json(content)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            cause = f"{field_path} {first_error['msg']}".strip()
            raise UdcsitError(
                f"{path}: not the manifest of a udcsit dataset ({cause}). "
                "Restore it from a copy, or build the dataset again in a new directory"
            ) from None

    def to_json(self) -> str:
        """Serialize the manifest with exactly the fields of its format version."""
        return self.model_dump_json(indent=1, exclude=self.format_spec.missing_manifest_fields) + "\n"

    @property
    def format_spec(self) -> FormatSpec:
        """What this manifest's format version lacks."""
        return get_format_spec(self.format_version)

    @cached_property
    def revision(self) -> str:
        """The revision id: a digest of the manifest, and therefore of every shard."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    @property
    def description(self) -> str:
        """A phrase that names the revision."""
        return f"udcsit revision {self.revision}"

    @property
    def simulated(self) -> bool:
        """Whether any input was computed rather than photographed."""
        return any(credit.simulated for credit in self.credits)

    @property
    def compact(self) -> bool:
        """Whether any split stores compact frames."""
        return any(split.compact for split in self.splits.values())

    @property
    def maps_version(self) -> int:
        """The version of the algorithm that computed the maps and the contrast of every row.

        It is stored in `settings`, whose unknown keys every reader of format 2 includes in the revision id.
        """
        return self.settings.get(MAPS_VERSION_KEY, 1)

    def count_pairs_by_origin(self) -> list[tuple[OriginRecord, int]]:
        """Return each origin that has stored pairs, with their count."""
        if not self.format_spec.has_pair_records:
            algorithm_version = self.format_spec.implicit_row_algorithm_version
            origin = OriginRecord(credits=self.credits, settings=self.settings, recipe=algorithm_version)
            return [(origin, sum(split.row_count for split in self.splits.values()))]
        excluded_keys = self._get_excluded_keys()
        pair_counts = Counter(pair.origin for pair in self.pairs if (pair.split, pair.id) not in excluded_keys)
        return [(self.origins[index], pair_count) for index, pair_count in pair_counts.items()]

    def get_credits_by_pair(self) -> dict[tuple[str, str], list[Credit]]:
        """Map (split, id) to the pair's credits. A pair without a record has the manifest's `credits`."""
        credits = {(pair.split, pair.id): self.origins[pair.origin].credits for pair in self.pairs}
        return defaultdict(lambda: self.credits, credits)

    def get_split(self, name: str) -> Split:
        """Return the split called `name`, or raise UdcsitError with the valid names."""
        validate_choice("split", name, self.splits)
        return self.splits[name]

    def iterate_shards(self) -> Iterator[Shard]:
        """Yield the shards of every split and config."""
        for split in self.splits.values():
            for config in CONFIGS:
                yield from split.get_shards(config)

    def _get_excluded_keys(self) -> set[tuple[str, str]]:
        return {(pair.split, pair.id) for pair in self.left_out}


def _explain_missing_manifest(directory: Path) -> str:
    """Return the probable reason why `directory` has no manifest, and the fix."""
    if directory.name in SPLITS and (directory.parent / MANIFEST_FILENAME).is_file():
        return f"that is one split's directory; pass {directory.parent}, and the split {directory.name!r}"
    if (directory / STATE_FILENAME).is_file() or (directory / DATASET_DICT_FILENAME).is_file():
        return (
            f"no {MANIFEST_FILENAME}. If `save_to_disk` wrote it, use `datasets.load_from_disk`, or `udcsit build` it"
        )
    if directory.is_file():
        if (directory.parent / MANIFEST_FILENAME).is_file():
            return f"that is a file of a dataset; pass its directory, {directory.parent}"
        return "no dataset here (it is a file). If it is an archive of pairs, run `udcsit build` on it first"
    if directory.exists():
        return (
            f"no dataset here (no {MANIFEST_FILENAME}). If it has the files of pairs, run `udcsit build` on it first. "
            + DOWNLOAD_INSTRUCTIONS
        )
    return f"no dataset here (no such directory). {DOWNLOAD_INSTRUCTIONS}"
