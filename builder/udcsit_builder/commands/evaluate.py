"""`udcsit evaluate`: scores of directories of predictions, or of the dataset's inputs."""

from collections.abc import Sequence
from pathlib import Path

from udcsit_datasets.errors import resolve_choice
from udcsit_datasets.format.provenance import Provenance
from udcsit_datasets.image.filters import disable_opencv_threading
from udcsit_datasets.io.progress import iterate_with_progress
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.scoring import Scores, get_scoring_rules, score_pair, validate_has_gt
from udcsit_datasets.scoring.backend import NUMPY_BACKEND
from udcsit_datasets.scoring.lpips import Lpips, disable_blas_threading
from udcsit_datasets.scoring.pair import METRIC_NAMES

from ..concurrency import map_on_threads
from ..sources.predictions import Scale, find_predictions, is_self_ensemble, name_models, read_prediction
from ..storage.pixel_reader import VerifiedPairTable


def score_predictions(
    revision: Revision,
    split: str,
    directories: Sequence[Path] = (),
    *,
    protocol: str = "default",
    scale: Scale = "unit",
    metrics: Sequence[str] = (),
    progress: bool = False,
) -> Scores:
    """Score each of `directories` as one model on `split`. Without any, score the split's inputs.

    `metrics` names the built-in metrics to compute besides PSNR and SSIM.
    """
    metrics = [resolve_choice("metric", metric, METRIC_NAMES) for metric in metrics]
    rules = get_scoring_rules(protocol)
    pairs = VerifiedPairTable(revision, split)
    validate_has_gt(pairs)
    files_by_model = find_predictions(name_models(directories), pairs.ids, pairs.shapes[0], scale)
    self_ensemble_models = [model for model, files in files_by_model.items() if is_self_ensemble(files)]
    lpips = Lpips(NUMPY_BACKEND) if "lpips" in metrics else None

    def score_row(row: int) -> dict[str, dict[str, float]]:
        reference = pairs.read_reference(row)
        if not files_by_model:
            return {"input": score_pair(reference, None, rules, "the input", lpips)}
        return {
            model: score_pair(reference, read_prediction(files[row], reference, scale), rules, files[row].name, lpips)
            for model, files in files_by_model.items()
        }

    with disable_opencv_threading(), disable_blas_threading():
        results = map_on_threads(score_row, range(len(pairs)))
        rows = list(iterate_with_progress(results, "Scoring", len(pairs), progress))
    sources = [Provenance.from_manifest(revision.manifest)]
    return Scores.from_rows(
        pairs,
        rows,
        protocol,
        sources,
        split,
        self_ensemble_models=self_ensemble_models,
        has_builtin_lpips=lpips is not None,
    )
