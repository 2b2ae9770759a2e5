"""`evaluate`: calling conventions, statistics, reports and saved predictions."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.regression import MeanSquaredError

from support import networks
from support.pairs import make_annotation_row, make_pair, make_source, save_frame, write_lines
from udcsit_builder import build
from udcsit_builder.commands.evaluate import score_predictions
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.image import bayer
from udcsit_datasets.io.revisions import locate_revision
from udcsit_loaders import Metric, Predictor, Restorer, evaluate, predict_tiled

BAYER_CELLS = [bayer.UDCSIT_CELL, *bayer.SENSOR_CELLS.values()]
OPTIONS_BY_NETWORK = {
    networks.MultiScaleNetwork: {},
    networks.MultipleOfEightNetwork: {},
    networks.SquareInputNetwork: {"square": True},
    networks.PsfInputNetwork: {"adapter": lambda model, lq: model(lq, torch.zeros(5))},
}


def compute_psnr(prediction, raw_gt):
    return -10 * np.log10(np.mean((prediction.clip(0, 1) - raw_gt / 1023) ** 2))


def predict_affine(raw_lq):
    """Return the prediction of an untrained `AffineNetwork`."""
    return 0.9 * raw_lq / 1023 + 0.02


def compute_affine_psnr(pair):
    gt, lq = pair
    return compute_psnr(predict_affine(lq), gt)


@pytest.mark.parametrize("tile", [None, 44])
@pytest.mark.parametrize("network_class", OPTIONS_BY_NETWORK)
def test_every_calling_convention_gives_same_score(small_dataset, network_class, tile):
    model = network_class()
    scores = evaluate(model, small_dataset.directory, split="test", tile=tile, **OPTIONS_BY_NETWORK[network_class])
    expected = [compute_affine_psnr(small_dataset.pairs[pair_id]) for pair_id in ("47", "48")]
    assert scores.per_pair["model"]["psnr"] == pytest.approx(expected, abs=1e-4)
    assert model.training
    assert model.dropout.training


@given(st.integers(1, 70), st.integers(1, 70), st.integers(4, 50), st.sampled_from(list(OPTIONS_BY_NETWORK)))
def test_tile_padding_is_cropped_from_prediction(height, width, tile_size, network_class):
    frame = torch.rand(4, height, width, generator=torch.Generator().manual_seed(0))
    prediction = predict_tiled(network_class(), frame, size=tile_size, **OPTIONS_BY_NETWORK[network_class])
    torch.testing.assert_close(prediction, 0.9 * frame + 0.02)


def test_evaluate_sets_and_restores_mode_of_module_wrapped_in_function(small_dataset):
    model = networks.MultiScaleNetwork()
    model.unused_layer.eval()
    expected_psnr = compute_affine_psnr(small_dataset.pairs["47"])
    for wrapper in (lambda lq: model(lq)[-1], model.forward, partial(model.forward)):
        scores = evaluate(wrapper, small_dataset.directory, split="test")
        assert scores.per_pair["model"]["psnr"][0] == pytest.approx(expected_psnr, abs=1e-4)
        assert model.dropout.training
        assert not model.unused_layer.training
    assert model(torch.ones(1, 4, 64, 64))[-1].std() > 0  # Dropout is active again.


def test_predictor_sets_and_restores_mode_when_forward_is_called_directly():
    dropout = torch.nn.Dropout()
    frame = torch.rand(4, 8, 8)
    for wrapper in (lambda lq: dropout.forward(lq), partial(dropout.forward)):
        assert Predictor(wrapper)(frame).equal(frame)
        assert dropout.training


def test_float64_input_is_cast_to_network_dtype(train_split):
    frame = train_split[0]["lq"] / 1023
    network = Restorer()
    for model in (network, lambda lq: network(lq), Restorer().double()):
        np.testing.assert_allclose(predict_tiled(model, frame), frame, atol=1e-6)


def test_predictor_accepts_closure_with_unbound_variable():
    predictor = Predictor(lambda lq: lq if len(lq) == 1 else late_bound_model(lq))
    assert predictor(torch.ones(4, 8, 8)).mean() == 1
    late_bound_model = Restorer()


@pytest.mark.parametrize(
    "model",
    [lambda x: (x, x), lambda x: [x[..., ::2, ::2]], lambda x: None],
    ids=["two full-size outputs", "no full-size output", "None"],
)
def test_evaluate_rejects_output_without_unique_prediction(small_dataset, model):
    with pytest.raises(UdcsitError, match="Give an adapter"):
        evaluate(model, small_dataset.directory)


def test_model_error_gets_note_with_input_shape(small_dataset):
    with pytest.raises(RuntimeError) as error:
        evaluate(networks.SquareInputNetwork(), small_dataset.directory, multiple=1)
    assert "(1, 4, 96, 80). `multiple`, `square`" in error.value.__notes__[0]


def test_predictor_selects_dict_output_with_input_shape():
    predictor = Predictor(lambda x: {"features": x.repeat(1, 2, 1, 1), "out": x + 1})
    assert predictor(torch.zeros(4, 5, 6)).mean() == 1


def test_autocast_runs_model_in_reduced_precision(small_dataset):
    convolution = torch.nn.Conv2d(4, 4, 1)
    output_dtypes = []
    convolution.register_forward_hook(lambda module, inputs, output: output_dtypes.append(output.dtype))
    assert predict_tiled(convolution, torch.rand(4, 8, 8), autocast=True).dtype == torch.float32
    evaluate(convolution, small_dataset.directory, split="test", autocast=torch.float16)
    assert output_dtypes == [torch.bfloat16, torch.float16, torch.float16]


def test_evaluate_reports_progress(small_dataset, capsys):
    evaluate(torch.nn.Identity(), small_dataset.directory, split="test")
    assert "Scoring" in capsys.readouterr().err


@given(st.sampled_from(BAYER_CELLS), st.sampled_from(BAYER_CELLS), st.integers(1, 6), st.integers(1, 6))
def test_predictor_converts_input_to_bayer_cell_of_model(input_cell, model_cell, height, width):
    """The integer part of each photosite is its plane index, and the fractional part encodes its position."""
    model_inputs = []

    def record_input(x):
        model_inputs.append(x[0])
        return x

    plane_indices = torch.arange(4.0)[:, None, None]
    positions = torch.arange(4.0 * height * width).view(2 * height, 2 * width) / 1000
    planes = plane_indices + bayer.pack(positions, input_cell)
    predictor = Predictor(record_input, multiple=1, bayer_cell=model_cell)
    assert predictor(planes, bayer_cell=input_cell).equal(planes)
    assert (model_inputs[0].floor() == plane_indices).all()

    # Photosites that are adjacent in the model's mosaic were adjacent in the input's.
    received_positions = bayer.unpack(model_inputs[0], model_cell) % 1
    neighbor_offsets = {
        round(abs(difference) * 1000)
        for axis in (0, 1)
        for difference in received_positions.diff(dim=axis).flatten().tolist()
    }
    assert neighbor_offsets <= {1, 2 * width}


@pytest.fixture(scope="module")
def comparison_scores(train_split):
    """The scores of two models that differ little, but consistently."""
    return evaluate({"baseline": lambda x: 1.02 * x, "candidate": lambda x: 1.01 * x}, train_split)


@pytest.fixture(scope="module")
def psnr_differences(comparison_scores):
    return comparison_scores.per_pair["candidate"]["psnr"] - comparison_scores.per_pair["baseline"]["psnr"]


def test_difference_interval_is_paired(comparison_scores, psnr_differences):
    baseline = comparison_scores.summary["baseline"]["All"]["psnr"]
    candidate = comparison_scores.summary["candidate"]["All"]["psnr"]
    low, high = candidate["difference"]["interval"]
    assert baseline["interval"][0] < candidate["interval"][1]
    assert high < 0
    assert (high - low) / 2 == pytest.approx(1.96 * psnr_differences.std() / 40**0.5, rel=0.15)


def test_win_rate_is_fraction_of_pairs_with_higher_score(comparison_scores, psnr_differences):
    expected = (psnr_differences > 0).mean()
    for summary in (comparison_scores.summary, json.loads(comparison_scores.to_json())["scores"]):
        assert summary["candidate"]["All"]["psnr"]["difference"]["won"] == expected


def test_every_table_format_shows_difference_and_interval(comparison_scores, psnr_differences):
    low, high = comparison_scores.summary["candidate"]["All"]["psnr"]["difference"]["interval"]
    for table in (str(comparison_scores), comparison_scores.to_markdown(), comparison_scores.to_latex()):
        assert f"{psnr_differences.mean():+.2f} ({low:+.2f}, {high:+.2f})" in table
        assert table.count("Inside flare") == 2


def test_intervals_resample_scenes(tmp_path):
    """Ten scenes of four nearly identical pairs must give the interval of 10 samples, not of 40."""
    pairs = {}
    for index in range(40):
        gt, lq = make_pair(index // 4)
        pairs[str(index)] = (gt, lq + np.uint16(index % 4))
    make_source(tmp_path / "source", pairs)
    annotation_file = write_lines(tmp_path / "scenes.csv", "id,scene", *(f"{n},s{n // 4}" for n in range(40)))
    directory = build(tmp_path / "source", tmp_path / "built", annotations=annotation_file, align="none").output

    scores = evaluate(None, directory, split="train")
    low, high = scores.summary["input"]["All"]["psnr"]["interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * scores.per_pair["input"]["psnr"].std() / 10**0.5, rel=0.2)
    assert "over scenes" in str(scores)


def test_evaluate_computes_and_reports_custom_metrics(small_dataset):
    metrics = {
        "mse": MeanSquaredError(),
        "red": Metric(lambda prediction, gt: gt[:, 0].mean(), on="rgb"),
        "mae": Metric(torch.nn.functional.l1_loss, better="lower"),
    }
    models = {"input": None, "brighter": lambda x: 1.05 * x}
    scores = evaluate(models, small_dataset.directory, split="test", metrics=metrics)

    gt, lq = (frame / 1023 for frame in small_dataset.pairs["47"])
    expected = [((gt - lq) ** 2).mean(), ((1.9 * gt[1]).clip(0, 1) ** (1 / 2.2)).mean(), np.abs(gt - lq).mean()]
    assert [scores.per_pair["input"][name][0] for name in metrics] == pytest.approx(expected, rel=1e-4)
    assert [scores.summary["brighter"]["All"][name]["difference"]["won"] for name in metrics] == [1, None, 1]
    assert "input mae" in str(scores)
    assert "mse,red,mae" in scores.to_csv()


@pytest.fixture(scope="module")
def validation_split(small_dataset):
    return load_dataset(small_dataset.directory, split="validation")


@pytest.fixture(scope="module")
def revision_id(small_dataset):
    return locate_revision(small_dataset.directory).manifest.revision


def assert_omits_revision_and_split(scores, revision_id):
    for report in (str(scores), scores.to_json(), scores.to_csv()):
        assert revision_id not in report
        assert "validation" not in report


@pytest.mark.parametrize(
    "derive",
    [lambda ds: ds, lambda ds: ds.shuffle(seed=0), lambda ds: ds.map(lambda row: {"note": "custom"})],
    ids=["original", "shuffled", "extra column"],
)
def test_report_names_revision_of_complete_unmodified_split(validation_split, revision_id, derive):
    scores = evaluate(None, derive(validation_split))
    assert f"Revision {revision_id}, split validation" in str(scores)


SPLIT_MODIFICATIONS = {
    "subset": lambda ds: ds.select([0, 1]),
    "duplicate row": lambda ds: ds.select([0, 0, 1, 2, 3, 4]),
    "pixels": lambda ds: ds.map(lambda row: {"lq": row["lq"] + np.uint16(row["id"] == "45")}).remove_columns(
        "pixel_hash"
    ),
    "label": lambda ds: ds.map(lambda row: {"streak": True}),
    "white level": lambda ds: ds.map(lambda row: {"white_level": 4095.0}),
}


@pytest.mark.parametrize("modification", SPLIT_MODIFICATIONS)
def test_report_omits_revision_of_modified_split(validation_split, revision_id, modification):
    scores = evaluate(None, SPLIT_MODIFICATIONS[modification](validation_split))
    assert_omits_revision_and_split(scores, revision_id)


def test_report_omits_revision_of_sliced_split(small_dataset, revision_id):
    scores = evaluate(None, small_dataset.directory, split="validation[:2]")
    assert_omits_revision_and_split(scores, revision_id)


def test_evaluate_rejects_corrupt_shard(small_dataset, tmp_path):
    directory = shutil.copytree(small_dataset.directory, tmp_path / "udcsit")
    (shard,) = directory.glob("test/*.arrow")
    gt, lq = small_dataset.pairs["48"]
    shard.write_bytes(shard.read_bytes().replace(gt.tobytes(), lq.tobytes()))
    with pytest.raises(UdcsitError, match=r"pair 48: .*`udcsit verify`"):
        evaluate(None, directory, split="test")


@pytest.fixture(scope="module")
def exact_pair_dataset(tmp_path_factory):
    """A dataset of indoor pairs 1, 2 and 7 without flare. The input of pair 2 equals its GT."""
    directory = tmp_path_factory.mktemp("exact")
    pairs = {"1": make_pair(1), "2": (make_pair(2)[0],) * 2, "7": make_pair(7)}
    make_source(directory / "source", pairs, make_annotation=make_annotation_row)
    return build(directory / "source", directory / "built", align="none").output


@pytest.fixture(scope="module")
def exact_pair_scores(exact_pair_dataset):
    return evaluate({"input": None, "darker": lambda x: 0.9 * x}, exact_pair_dataset, split="train")


def test_mean_psnr_omits_and_reports_exact_pair(exact_pair_scores):
    expected = np.mean([compute_psnr(lq / 1023, gt) for gt, lq in (make_pair(1), make_pair(7))])
    assert exact_pair_scores.psnr == pytest.approx(expected, abs=1e-4)
    assert exact_pair_scores.summary["darker"]["All"]["psnr"]["count"] == 2
    assert exact_pair_scores.exact_pairs == ["2"]
    caption = str(exact_pair_scores).rpartition("\n")[2]
    assert "PSNR omits 2" in caption


def test_table_omits_empty_groups_and_non_finite_values(exact_pair_scores):
    table = str(exact_pair_scores).rpartition("\n")[0]
    for text in ("inf", "nan", "Outdoor", "Inside flare"):
        assert text not in table


def test_mean_of_empty_group_is_nan(exact_pair_scores):
    assert np.isnan(exact_pair_scores.mean("psnr", "Outdoor"))


def test_psnr_is_infinite_when_all_pairs_are_exact(exact_pair_dataset):
    assert evaluate(None, exact_pair_dataset, split="train[1:2]").psnr == np.inf


MODELS = {"affine": networks.MultiScaleNetwork(), "tripled": lambda x: 3 * x}


@pytest.fixture(scope="module")
def saved_evaluation(small_dataset, tmp_path_factory):
    """(directory, scores) of `MODELS` on the validation split. Tests that change its contents use a copy."""
    directory = tmp_path_factory.mktemp("saved") / "results"
    return directory, evaluate(MODELS, small_dataset.directory, save_to=directory, protocol="ecfnet")


@pytest.fixture
def copied_results(saved_evaluation, tmp_path):
    """A copy of the saved predictions, with new modification times."""
    directory, _ = saved_evaluation
    return shutil.copytree(directory, tmp_path / "results", copy_function=shutil.copy)


def test_evaluate_command_reproduces_scores_from_overwritten_predictions(small_dataset, saved_evaluation, run_udcsit):
    directory, _ = saved_evaluation
    scores = evaluate(MODELS, small_dataset.directory, save_to=directory, protocol="ecfnet")
    options = ["--predictions", directory / "affine", "--predictions", directory / "tripled", "--protocol", "ecfnet"]
    assert run_udcsit("evaluate", small_dataset.directory, *options) == (0, f"{scores}\n")


def test_evaluate_command_suggests_model_subdirectories(small_dataset, copied_results, run_udcsit):
    message, _ = run_udcsit("evaluate", small_dataset.directory, "--predictions", copied_results.name)
    assert "results/affine, results/tripled" in message


def test_save_to_overwrites_copied_predictions(small_dataset, saved_evaluation, copied_results):
    _, expected = saved_evaluation
    scores = evaluate(MODELS, small_dataset.directory, save_to=copied_results, protocol="ecfnet")
    assert str(scores) == str(expected)


def test_save_to_rejects_directory_with_unrelated_files(small_dataset):
    with pytest.raises(UdcsitError, match=r"contains 41\.npy.*did not write"):
        evaluate(None, small_dataset.directory, save_to=small_dataset.source / "input")


def test_save_to_rejects_modified_prediction(small_dataset, copied_results):
    path = copied_results / "tripled/42.npy"
    np.save(path, np.load(path) / 3)
    with pytest.raises(UdcsitError, match=r"contains 42\.npy.*changed since"):
        evaluate(MODELS, small_dataset.directory, save_to=copied_results)


@pytest.fixture(scope="module")
def input_only_dataset(small_dataset, tmp_path_factory):
    """A test split without GT, whose pair 41 has the input of pair 1 of `small_dataset`."""
    directory = tmp_path_factory.mktemp("input-only")
    save_frame(directory / "source/test/input/41.npy", small_dataset.pairs["1"][1])
    return build(directory / "source", directory / "built").output


def test_save_to_rejects_predictions_of_another_dataset(input_only_dataset, copied_results):
    with pytest.raises(UdcsitError, match="did not write for these pairs"):
        evaluate(MODELS, input_only_dataset, split="test", save_to=copied_results)


def test_save_to_writes_predictions_for_split_without_gt(small_dataset, input_only_dataset, tmp_path):
    scores = evaluate(MODELS["affine"], input_only_dataset, split="test", save_to=tmp_path / "results")
    assert "no GT" in str(scores)
    expected = predict_affine(small_dataset.pairs["1"][1])
    np.testing.assert_allclose(np.load(tmp_path / "results/41.npy"), expected, atol=1e-6)


def test_score_predictions_rejects_predictions_of_different_inputs(small_dataset, tmp_path):
    make_source(tmp_path / "source/test", {"47": make_pair(1), "48": make_pair(2)})
    other_dataset = build(tmp_path / "source", tmp_path / "built", align="none").output
    evaluate(None, other_dataset, split="test", save_to=tmp_path / "results")
    with pytest.raises(UdcsitError, match=r"47\.npy: it was predicted from another input"):
        score_predictions(locate_revision(small_dataset.directory), "test", [tmp_path / "results"])


def test_score_predictions_accepts_predictions_saved_before_gt_was_added(small_dataset, tmp_path):
    for pair_id in ("47", "48"):
        save_frame(tmp_path / f"source/test/input/{pair_id}.npy", small_dataset.pairs[pair_id][1])
    input_only_dataset = build(tmp_path / "source", tmp_path / "built", align="none").output
    evaluate(None, input_only_dataset, split="test", save_to=tmp_path / "results")
    scores = score_predictions(locate_revision(small_dataset.directory), "test", [tmp_path / "results"])
    assert scores.psnr == evaluate(None, small_dataset.directory, split="test").psnr
