"""The scores JSON as a table reads it. A run is one model's scores in one such file."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

import numpy as np
import pydantic

from ..errors import UdcsitError
from ..format.ids import compute_digest
from .bootstrap import assign_scene_indices
from .pair import REGION_TITLES
from .reports import ALL_GROUP, UNKNOWN_SOURCE

if TYPE_CHECKING:
    from .scores import Scores

_FILE_HINT = "pass the output of `udcsit evaluate --json` or of `Scores.to_json()`"
_BUILT_IN_LOWER_IS_BETTER = {"lpips": True}


class PairScores(pydantic.BaseModel, frozen=True):
    """Each pair's scores by model and metric, with None for an empty region. `groups` lists indices into `ids`."""

    ids: list[str]
    scenes: list[str | None]
    groups: dict[str, list[pydantic.NonNegativeInt]]
    scores: dict[str, dict[str, list[float | None]]]
    lower_is_better: dict[str, bool | None] = {}

    @pydantic.model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        lengths = {len(values) for model_scores in self.scores.values() for values in model_scores.values()}
        if lengths | {len(self.scenes)} != {len(self.ids)}:
            raise ValueError("every list must have one value for each id")
        if any(max(rows, default=0) >= len(self.ids) for rows in self.groups.values()):
            raise ValueError("a group has an index that is out of range")
        return self

    @cached_property
    def id_order(self) -> np.ndarray:
        """The indices that sort the pairs by id. All arrays of a `Run` are in this order."""
        return np.argsort(self.ids, stable=True)

    @cached_property
    def sorted_ids(self) -> list[str]:
        """The ids in `id_order`."""
        return [self.ids[row] for row in self.id_order]

    @cached_property
    def scene_indices(self) -> np.ndarray:
        """Each pair's scene index, in `id_order`."""
        return assign_scene_indices([self.scenes[row] for row in self.id_order], self.sorted_ids)

    def compute_group_mask(self, group: str) -> np.ndarray:
        """Return the mask of the pairs in `group`, in `id_order`."""
        mask = np.zeros(len(self.ids), bool)
        mask[self.groups.get(group, [])] = True
        return mask[self.id_order]

    def compute_digest(self) -> str:
        """Return a digest of the ids, the scenes and the groups, which does not depend on the pairs' order."""
        masks = [(group, self.compute_group_mask(group).tobytes()) for group in sorted(self.groups)]
        return compute_digest(self.sorted_ids, self.scene_indices.tolist(), masks)


class SavedMean(pydantic.BaseModel, frozen=True):
    """The part of an `Estimate` that a table uses."""

    count: int
    mean: Annotated[float, pydantic.BeforeValidator(lambda value: math.nan if value is None else value)]


class ScoresFile(pydantic.BaseModel, frozen=True):
    """The result of `Scores.to_json`. A file of version 0.1 has none of the items from `maps_version` on."""

    revision: str
    split: str
    protocol: str
    scores: Annotated[dict[str, dict[str, dict[str, SavedMean]]], pydantic.Field(min_length=1)]
    subsets: list[str] = []
    exact_pairs: list[str] = []
    maps_version: int | None = 1
    self_ensemble: bool = False
    self_ensemble_models: list[str] | None = None
    lpips_network: str | None = None
    simulated: bool | None = None
    frame_shape: tuple[int, ...] | None = None
    content_digest: str = ""
    pairs: PairScores | None = None

    @pydantic.model_validator(mode="after")
    def _validate_models(self) -> Self:
        for model, groups in self.scores.items():
            if self.pairs and list(self.pairs.scores.get(model, ())) != list(groups.get(ALL_GROUP, ())):
                raise ValueError(f"`pairs` and `scores` have different metrics for the model {model!r}")
        return self


class PairSet(NamedTuple):
    """The identity of the scored pairs. `digest` is "" if the revision and the split are known."""

    revision: str
    split: str
    pair_count: int
    digest: str


class EvaluationKey(NamedTuple):
    """What runs must have in common to share a column."""

    pair_set: PairSet
    protocol: str


@dataclass(frozen=True, eq=False)
class Run:
    """One model's scores in a scores JSON. `source` names that JSON in messages, and `path` is None for a `Scores`."""

    file: ScoresFile
    model: str
    source: str
    path: Path | None

    @property
    def means(self) -> dict[str, dict[str, SavedMean]]:
        """The saved means, by group and metric."""
        return self.file.scores[self.model]

    @property
    def metrics(self) -> list[str]:
        """The names of the run's metrics."""
        return list(self.means[ALL_GROUP])

    @property
    def is_self_ensemble(self) -> bool:
        """Whether the predictions were self-ensembles. In a file that has them, the input's row is not one."""
        models = self.file.self_ensemble_models
        return self.file.self_ensemble if models is None else self.model in models

    @cached_property
    def pair_values(self) -> dict[str, np.ndarray]:
        """Each metric's values in the order of the ids, with NaN for an empty region. Empty without `file.pairs`."""
        pairs = self.file.pairs
        if pairs is None:
            return {}
        return {metric: np.array(values, float)[pairs.id_order] for metric, values in pairs.scores[self.model].items()}

    @cached_property
    def key(self) -> EvaluationKey:
        """The run's pairs and protocol. If the file does not identify its pairs, no other file has this key."""
        file = self.file
        pair_count = max(mean.count for mean in self.means[ALL_GROUP].values())
        pair_digest = ""
        if file.revision == UNKNOWN_SOURCE:
            identity = file.pairs.compute_digest() if file.pairs else self.source
            pair_digest = compute_digest(identity, file.content_digest, file.frame_shape)
        return EvaluationKey(PairSet(file.revision, file.split, pair_count, pair_digest), file.protocol)

    def get_lower_is_better(self, metric: str) -> bool | None:
        """Return whether lower values of `metric` are better, or None if that is unknown."""
        if metric in ("psnr", "ssim", *REGION_TITLES):
            return False
        declared_directions = self.file.pairs.lower_is_better if self.file.pairs else {}
        if declared_directions.get(metric) is not None:
            return declared_directions[metric]
        return _BUILT_IN_LOWER_IS_BETTER.get(metric.lower())


def read_runs(path: Path) -> list[Run]:
    """Return a run for each model of the scores JSON at `path`, or raise UdcsitError if it is another kind of file."""
    if path.is_dir():
        raise UdcsitError(f"{path} is a directory; {_FILE_HINT}, or a glob such as '{path / '*.json'}'")
    with path.open("rb") as file:
        # A glob can match a checkpoint, which must not be read whole.
        first_bytes = file.peek().lstrip()
        if not first_bytes.startswith(b"{"):
            cause = "it is not a JSON object" if first_bytes else "it is empty"
            raise UdcsitError(f"{path} is not a scores JSON: {cause}; {_FILE_HINT}")
        return _parse_runs(file.read(), str(path), path)


def convert_to_runs(scores: "Scores", source: str) -> list[Run]:
    """Return a run for each model of `scores`, as if they had been saved and read."""
    return _parse_runs(scores.to_json(), source)


def _parse_runs(text: str | bytes, source: str, path: Path | None = None) -> list[Run]:
    try:
        file = ScoresFile.model_validate_json(text)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        cause = f"`{location}`: {first_error['msg']}" if location else first_error["msg"]
        raise UdcsitError(f"{source} is not a scores JSON ({cause}); {_FILE_HINT}") from None
    if not all(groups.get(ALL_GROUP) for groups in file.scores.values()):
        raise UdcsitError(f"{source} has no scores, because its pairs have no GT; score another split")
    return [Run(file, model, source, path) for model in file.scores]
