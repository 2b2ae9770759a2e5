"""The official form of saved predictions, and the settings that scores and predictions record."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from support.downloads import make_feng_s
from support.pairs import make_source
from udcsit_builder import build
from udcsit_builder.commands.evaluate import score_predictions
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.provenance import Provenance
from udcsit_datasets.io.revisions import locate_revision
from udcsit_loaders import evaluate


def stretch_contrast(lq):
    """A model whose output exceeds 0..1 at both ends."""
    return 2.5 * lq - 0.25


@pytest.fixture
def save_predictions(small_dataset, tmp_path):
    return partial(evaluate, stretch_contrast, small_dataset.directory, split="test", save_to=tmp_path, progress=False)


@pytest.fixture
def score_files(small_dataset, tmp_path):
    return partial(score_predictions, locate_revision(small_dataset.directory), "test", [tmp_path])


def assert_same_scores(scores, expected):
    (values_by_metric,) = scores.per_pair.values()
    for metric, values in expected.per_pair["model"].items():
        np.testing.assert_allclose(values_by_metric[metric], values, atol=1e-5, err_msg=metric)


def test_official_form_is_channels_last_raw_values(small_dataset, save_predictions, tmp_path):
    save_predictions(save_format="official")
    _, lq = small_dataset.pairs["47"]
    saved = np.load(tmp_path / "47.npy")
    assert saved.dtype == np.float32
    np.testing.assert_allclose(saved, (2.5 * lq - 0.25 * 1023).clip(0, 1023).transpose(1, 2, 0), atol=1e-3)


@pytest.mark.parametrize("protocol", ["default", "ecfnet"])
def test_official_form_is_read_back_to_the_same_scores(save_predictions, score_files, protocol):
    expected = save_predictions(save_format="official", protocol=protocol)
    assert_same_scores(score_files(protocol=protocol), expected)


def test_official_form_without_records_is_read_with_scale_codes(save_predictions, score_files, tmp_path):
    expected = save_predictions(save_format="official")
    shutil.rmtree(tmp_path / ".udcsit-predictions")
    assert_same_scores(score_files(scale="codes"), expected)


def test_official_form_restores_the_black_level(tmp_path):
    pairs = make_source(tmp_path / "source", [1])
    build(tmp_path / "source", tmp_path / "built", align="none", black_level=[1, 2, 3, 4], white_level=1023)
    evaluate(None, tmp_path / "built", split="train", save_to=tmp_path / "out", save_format="official", progress=False)
    expected = np.maximum(pairs["1"][1].transpose(1, 2, 0), [1, 2, 3, 4])
    np.testing.assert_allclose(np.load(tmp_path / "out/1.npy"), expected, atol=1e-3)


def test_official_form_is_rejected_for_hdr_pairs(tmp_path):
    make_feng_s(tmp_path / "Feng-S", 1, 1, size=(32, 32))
    build(tmp_path / "Feng-S", tmp_path / "built")
    with pytest.raises(UdcsitError, match="tone-mapped"):
        evaluate(None, tmp_path / "built", split="train", save_to=tmp_path / "out", save_format="official")


def test_records_of_replaced_files_are_ignored(small_dataset, save_predictions, score_files, tmp_path):
    save_predictions(save_format="official", self_ensemble=True)
    for pair_id in ("47", "48"):
        np.save(tmp_path / f"{pair_id}.npy", small_dataset.pairs[pair_id][1] / 1023)
    scores = score_files()
    assert not scores.self_ensemble_models
    assert scores.psnr == pytest.approx(evaluate(None, small_dataset.directory, split="test").psnr, abs=1e-4)


@pytest.mark.parametrize("self_ensemble", [False, True])
def test_scores_of_saved_predictions_state_the_self_ensemble(save_predictions, score_files, self_ensemble):
    save_predictions(self_ensemble=self_ensemble)
    assert json.loads(score_files().to_json())["self_ensemble"] is self_ensemble


def test_directory_with_only_some_self_ensembles_is_rejected(small_dataset, save_predictions, score_files, tmp_path):
    save_predictions(self_ensemble=True)
    first_pair = load_dataset(small_dataset.directory, split="test").select([0])
    evaluate(stretch_contrast, first_pair, save_to=tmp_path, progress=False)
    with pytest.raises(UdcsitError, match=r"self-ensembles, except 47\.npy"):
        score_files()


def test_scores_state_the_maps_version_of_the_manifest(small_dataset):
    revision = locate_revision(small_dataset.directory)
    scores = score_predictions(revision, "test")
    assert json.loads(scores.to_json())["maps_version"] == revision.manifest.maps_version
    assert f"Flare maps version {revision.manifest.maps_version}." in str(scores)


@pytest.mark.parametrize(
    ("versions", "expected", "caption"),
    [([7], 7, "maps version 7"), ([7, 8], None, "mixed versions (7, 8)"), ([], None, "unknown version")],
)
def test_scores_state_the_maps_versions_of_the_provenance(small_dataset, versions, expected, caption):
    ds = load_dataset(small_dataset.directory, split="test")
    (provenance,) = Provenance.parse_description(ds.info.description)
    ds.info.description = "\n".join(str(provenance.model_copy(update={"maps_version": value})) for value in versions)
    scores = evaluate(None, ds, progress=False)
    assert json.loads(scores.to_json())["maps_version"] == expected
    assert caption in str(scores)
