"""Tests of `udcsit table` and its Python function, on simulated scores."""

import csv
import io
import json
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

from support.scores import make_scores, save_scores
from udcsit_builder import simulate, table
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_loaders import evaluate

PSNR = np.array([20.0, 22.0, 27.0, 31.0])
SPECIAL_NAMES = ["[a]_b & 5% #1", "*x* $y$ {z}", r"a|b \input <i>", "λ=0.1 Ω ~^ --fast", "=1+1", 'two\nlines, "q"']


def make_runs(*offsets, **fields):
    return [make_scores(PSNR + offset, **fields) for offset in offsets]


def make_test_split_scores(psnr=27.5, **fields):
    """Return scores on pairs with the label counts of the official test split."""
    class_counts = {
        "environment": [188, 50],
        "time_of_day": [111, 112, 15],
        "light_source": [23, 29, 119, 67],
        "glare": [23, 215],
        "shimmer": [57, 181],
        "streak": [135, 103],
    }
    labels = {label: np.repeat(np.arange(len(counts)), counts) for label, counts in class_counts.items()}
    return make_scores(np.full(238, psnr), **{"labels": labels, "split": "test"} | fields)


def save_test_split_scores(path, scores, **items):
    return save_scores(path, scores, **{"simulated": False, "frame_shape": [4, 1792, 1280]} | items)


def get_entry(result, method, metric="psnr", group="All"):
    (entry,) = [
        entry for entry in result.entries if (entry.method, entry.metric, entry.group) == (method, metric, group)
    ]
    return entry


@pytest.mark.parametrize("group", ["Inside streaks", "inside-streak"])
def test_region_is_selected_by_its_title_or_flare_type(group):
    scores = make_scores(PSNR, metrics={"psnr_in_streak": PSNR - 5})
    assert scores.mean("PSNR", group) == 20
    assert table(scores, groups=group).entries[0].mean == 20


def list_best_methods(result, metric):
    return [entry.method for entry in result.entries if entry.metric == metric and entry.is_best]


@pytest.fixture
def run_directory(tmp_path):
    """`runs/ours-{0,1,2}.json` and `runs/base-{0,1,2}.json` in the directory in which `run_udcsit` runs."""
    for method, offsets in {"ours": (1, 2, 3), "base": (-0.5, 0, 0.5)}.items():
        for seed, scores in enumerate(make_runs(*offsets)):
            save_scores(tmp_path / f"runs/{method}-{seed}.json", scores)
    return tmp_path / "runs"


class TestNumbers:
    def test_seeds_give_mean_and_sample_standard_deviation(self):
        entry = get_entry(table({"ours": make_runs(0, 1, 5)}), "ours")
        assert (entry.mean, entry.std, entry.run_count) == pytest.approx((27, statistics.stdev([0, 1, 5]), 3))

    def test_group_and_region_select_their_pairs(self):
        scores = make_scores(PSNR, metrics={"psnr_in_flare": [10, np.nan, 14, 18]})
        result = table({"ours": scores}, metrics="psnr", groups=["night", "inside-flare"])
        columns = [(entry.group, entry.metric, entry.mean, entry.pair_count) for entry in result.entries]
        assert columns == [("Night", "psnr", 26.5, 2), ("All", "psnr_in_flare", 14, 3)]

    def test_labels_selects_every_label_group(self):
        result = table(make_scores(PSNR), metrics="psnr", groups="labels")
        assert {entry.group: entry.mean for entry in result.entries} == {"Day": 23.5, "Night": 26.5}

    def test_best_follows_the_direction_of_each_metric(self):
        runs = {}
        for method, value in {"low": 1, "high": 2}.items():
            metrics = {metric: np.full(4, value) for metric in ("lpips", "error", "unspecified")}
            runs[method] = make_scores(PSNR + value, metrics=metrics, lower_is_better={"error": True})
        expected = {"psnr": ["high"], "lpips": ["low"], "error": ["low"], "unspecified": []}
        result = table(runs, metrics=list(expected))
        assert {metric: list_best_methods(result, metric) for metric in expected} == expected

    def test_scores_that_print_alike_are_both_best(self):
        result = table({"a": make_runs(0.001), "b": make_runs(0.002), "c": make_runs(-1)})
        assert list_best_methods(result, "psnr") == ["a", "b"]

    def test_difference_pairs_scores_by_id(self):
        ours = PSNR + np.array([0.5, 1.0, 0.2, 0.9])
        reversed_scores = make_scores(ours[::-1], ids=["3", "2", "1", "0"])
        entry = get_entry(table({"base": make_scores(PSNR), "ours": reversed_scores}, baseline="base"), "ours")
        assert entry.difference == pytest.approx(0.65)
        assert entry.interval == pytest.approx(tuple(stats.ttest_rel(ours, PSNR).confidence_interval()))

    def test_difference_treats_a_scene_as_one_sample(self):
        scenes = ["hall", "hall", "yard", "yard"]
        runs = {"base": make_scores(PSNR, scenes=scenes), "ours": make_scores(PSNR + np.arange(4), scenes=scenes)}
        expected = stats.ttest_1samp([0.5, 2.5], 0).confidence_interval()
        assert get_entry(table(runs, baseline="base"), "ours").interval == pytest.approx(tuple(expected))

    def test_note_says_when_an_interval_omits_seeds(self):
        assert "omit that of base." in str(table({"base": make_runs(0), "ours": make_runs(1, 2)}, baseline="base"))

    def test_pair_that_one_run_restores_exactly_is_omitted_for_all(self):
        result = table({"exact": make_scores([np.inf, 22, 27, 32]), "base": make_scores(PSNR)}, baseline="base")
        assert get_entry(result, "base").mean == pytest.approx(80 / 3)
        assert get_entry(result, "exact").difference == pytest.approx(1 / 3)
        assert "Means omit 0 " in str(result)

    def test_ground_truth_as_a_method_has_an_infinite_mean_and_no_difference(self):
        result = table({"gt": make_scores([np.inf] * 4), "base": make_scores(PSNR)}, baseline="base")
        assert (get_entry(result, "gt").mean, get_entry(result, "gt").difference) == (np.inf, None)

    def test_metric_that_only_some_seeds_have_is_noted(self):
        runs = [make_scores(PSNR, metrics={"lpips": [0.2] * 4}), make_scores(PSNR + 1)]
        assert "LPIPS of ours is from 1 of 2 runs" in str(table({"ours": runs}))

    @settings(max_examples=8)
    @given(st.permutations(range(4)), st.permutations([0.0, 0.4, 1.1]))
    def test_result_does_not_depend_on_the_order_of_pairs_or_seeds(self, rows, offsets):
        def compute_interval(rows, offsets):
            ids = [str(row) for row in rows]
            runs = [make_scores((PSNR * (1 + offset / 20))[list(rows)], ids=ids) for offset in offsets]
            return get_entry(table({"ours": runs, "base": make_runs(0, 1)}, baseline="base"), "ours").interval

        assert compute_interval(rows, offsets) == pytest.approx(compute_interval(range(4), sorted(offsets)))


class TestColumns:
    @pytest.mark.parametrize("fields", [{"revision": "0123456789ff"}, {"split": "test"}, {"protocol": "ecfnet"}])
    def test_runs_on_another_revision_split_or_protocol_get_their_own_column(self, fields):
        result = table({"a": make_runs(0), "b": make_runs(1, **fields)}, metrics="psnr", baseline="a")
        assert len({entry.dataset for entry in result.entries}) == 2
        assert not any(entry.is_best or entry.difference for entry in result.entries)

    @pytest.mark.parametrize(
        ("ids", "items", "column_count"),
        [("0123", {}, 1), ("0129", {}, 2), ("0123", {"content_digest": "twin"}, 2), ("0123", {"pairs": None}, 2)],
    )
    def test_filtered_pairs_share_a_column_only_if_they_are_the_same(self, tmp_path, ids, items, column_count):
        unknown = {"revision": "unknown", "split": "unknown"}
        first = save_scores(tmp_path / "a.json", make_scores(PSNR, **unknown))
        second = save_scores(tmp_path / "b.json", make_scores(PSNR + 1, ids=list(ids), **unknown), **items)
        assert len({entry.dataset for entry in table([first, second]).entries}) == column_count

    def test_maps_version_separates_only_the_regions(self, tmp_path):
        runs = make_runs(0, 1, metrics={"psnr_in_flare": PSNR})
        old = save_scores(tmp_path / "old.json", runs[0], maps_version=None)
        new = save_scores(tmp_path / "new.json", runs[1], maps_version=2)
        header = table([old, new], metrics=["psnr", "psnr_in_flare"]).to_markdown().splitlines()[0]
        assert header == "| Method | All, PSNR | Inside flare (maps v1), PSNR | Inside flare (maps v2), PSNR |"

    def test_named_datasets_give_the_matrix_of_trained_on_against_scored_on(self):
        real = [make_scores([27], revision="aaaa"), make_scores([30], revision="bbbb")]
        synthetic = [make_scores([20], revision="aaaa"), make_scores([45], revision="bbbb")]
        datasets = {"Feng-S": real[1], "UDC-SIT": real[0]}
        result = table({"Feng-S": synthetic, "UDC-SIT": real}, metrics="psnr", datasets=datasets)
        assert result.to_markdown().splitlines()[:4] == [
            "| Trained on | Feng-S, PSNR | UDC-SIT, PSNR |",
            "| --- | ---: | ---: |",
            "| Feng-S | **45.00** | 20.00 |",
            "| UDC-SIT | 30.00 | **27.00** |",
        ]

    def test_one_name_for_two_datasets_is_rejected(self):
        runs = [*make_runs(0), *make_runs(0, split="test")]
        with pytest.raises(UdcsitError, match="runs on different pairs"):
            table({"ours": runs}, datasets={"UDC-SIT": runs})

    def test_built_in_and_custom_lpips_do_not_share_a_column(self, tmp_path):
        built_in, custom = make_runs(0, 1, metrics={"lpips": [0.2] * 4})
        path = save_scores(tmp_path / "ours.json", built_in, lpips_network="VGG-16")
        with pytest.raises(UdcsitError, match=r"ours\.json \(VGG-16\) and .* compute LPIPS differently"):
            table({"ours": path, "base": custom})

    def test_self_ensemble_is_not_a_seed(self, tmp_path):
        ensemble = save_scores(tmp_path / "ensemble.json", make_scores(PSNR + 1), self_ensemble=True)
        assert "With self-ensemble: plus." in str(table({"ours": make_runs(0), "plus": ensemble}))
        with pytest.raises(UdcsitError, match=r"with self-ensemble .*ensemble\.json"):
            table({"ours": [*make_runs(0), ensemble]})


class TestPublished:
    def test_rows_have_their_value_protocol_and_source(self, tmp_path):
        path = save_test_split_scores(tmp_path / "ours.json", make_test_split_scores())
        result = table(path, published=True, groups=["All", "Night"])
        overall, night = (get_entry(result, "ECFNet (published)", group=group) for group in ("All", "Night"))
        assert (overall.mean, overall.protocol, overall.source[-7:]) == (28.22, "ecfnet", "Table 4")
        assert (night.mean, night.source[-9:]) == (27.06, "Table C.1")
        assert re.search(r"ECFNet \(published\) +ecfnet +28\.22", str(result))

    def test_only_rows_with_the_same_rules_are_ranked(self, tmp_path):
        path = save_test_split_scores(tmp_path / "ours.json", make_test_split_scores(27, protocol="discnet"))
        assert list_best_methods(table(path, published=True), "psnr") == ["UDC-UNet (published)"]

    def test_indoor_and_outdoor_rows_average_to_table_4(self):
        entries = table(published=True, metrics="psnr", groups=["All", "Indoor", "Outdoor"]).entries
        overall, indoor, outdoor = np.reshape([entry.mean for entry in entries if entry.dataset == "UDC-SIT"], (3, 6))
        assert (188 * indoor + 50 * outdoor) / 238 == pytest.approx(overall, abs=0.01)

    def test_official_annotation_file_is_accepted(self, samples_directory, tmp_path):
        with (samples_directory / "annotation_udc_sit.csv").open(encoding="utf-8-sig") as file:
            rows = [list(row.values())[2:] for row in csv.DictReader(file) if row["Dataset"] == "test"]
        environment, time_of_day, glare, shimmer, streak, light_source = np.array(rows, int).T
        labels = {"environment": environment // 2, "time_of_day": time_of_day - 1, "light_source": light_source}
        labels |= {"glare": glare, "shimmer": shimmer, "streak": streak}
        path = save_test_split_scores(tmp_path / "ours.json", make_test_split_scores(labels=labels))
        assert get_entry(table(path, published=True), "Input (published)").mean == 21.03

    @pytest.mark.parametrize(
        ("scores", "items", "cause"),
        [
            (make_test_split_scores(split="validation"), {}, "its split is validation"),
            (make_test_split_scores(revision="unknown"), {}, "not a complete, unchanged split"),
            (make_scores(PSNR, split="test"), {}, "4 pairs instead of 238"),
            (make_scores([25] * 238, split="test"), {}, "0 pairs labelled Indoor"),
            (make_test_split_scores(), {"simulated": True}, "inputs are simulated"),
            (make_test_split_scores(), {"simulated": None}, "an earlier version"),
            (make_test_split_scores(), {"frame_shape": [4, 448, 320]}, "shape"),
        ],
        ids=["validation", "filtered", "subset", "other pairs", "twin", "old file", "previews"],
    )
    def test_other_pairs_are_rejected(self, tmp_path, scores, items, cause):
        official = save_test_split_scores(tmp_path / "official.json", make_test_split_scores())
        other = save_test_split_scores(tmp_path / "other.json", scores, **items)
        with pytest.raises(UdcsitError, match=rf"other\.json: .*{cause}"):
            table([official, other], published=True)


class TestFormats:
    @pytest.fixture(scope="class")
    @classmethod
    def special_table(cls):
        runs = {name: make_runs(index, index + 0.5) for index, name in enumerate(SPECIAL_NAMES)}
        first_runs = runs[SPECIAL_NAMES[0]]
        return table(runs, baseline=SPECIAL_NAMES[-1], groups=["All", "Night"], datasets={"# set_1": first_runs})

    def test_markdown_renders_names_as_text(self, special_table):
        tokens = MarkdownIt("commonmark").enable("table").parse(special_table.to_markdown())
        names = [tokens[index + 2].children for index, token in enumerate(tokens) if token.type == "tr_open"][1:]
        assert [[(child.type, child.content) for child in name] for name in names] == [
            [("text", name.replace("\n", " "))] for name in SPECIAL_NAMES
        ]
        assert tokens[-1].type == "paragraph_close"

    @pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
    def test_latex_compiles_without_packages(self, special_table, tmp_path):
        tables = [special_table, replace(special_table, transpose=True), table(published=True)]
        body = "\n\n".join(result.to_latex() for result in tables)
        (tmp_path / "paper.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}\n{body}\n\\end{{document}}")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert process.returncode == 0, process.stdout

    def test_latex_of_scores_escapes_greek_letters_and_bars(self):
        assert r"$\lambda$=1\textbar{}a PSNR" in make_scores(PSNR, model="λ=1|a").to_latex()

    def test_latex_has_bold_and_minus_signs(self):
        result = table({"a_1": make_runs(0, 0.2), "b": make_runs(2, 2.2)}, metrics="psnr", baseline="b")
        assert r"a\_1 & 2 & 25.10 $\pm$ 0.14 & $-$2.00 ($-$2.61, $-$1.39) \\" in result.to_latex()
        assert r"b & 2 & \textbf{27.10 $\pm$ 0.14} &  \\" in result.to_latex()

    def test_csv_keeps_names_and_negative_numbers_and_disables_formulas(self, special_table):
        records = list(csv.DictReader(io.StringIO(special_table.to_csv())))[: len(SPECIAL_NAMES)]
        assert [record["method"] for record in records] == [name.replace("=1+1", "'=1+1") for name in SPECIAL_NAMES]
        assert float(records[0]["difference"]) == -5

    def test_transpose_prints_methods_as_columns(self):
        result = table({"a": make_runs(0), "b": make_runs(1)}, metrics="psnr", groups="labels", transpose=True)
        assert str(result).splitlines()[:3] == [
            "Method           a      b",
            "Day, PSNR    23.50  24.50*",
            "Night, PSNR  26.50  27.50*",
        ]


@pytest.mark.usefixtures("run_directory")
class TestCommand:
    def test_output_file_has_the_format_of_its_suffix(self, run_udcsit):
        _, expected = run_udcsit("table", "ours=runs/ours-*.json", "--format", "latex")
        assert run_udcsit("table", "ours=runs/ours-*.json", "-o", "paper/table.tex") == (0, "Wrote paper/table.tex\n")
        assert Path("paper/table.tex").read_text() == expected

    def test_evaluate_writes_a_file_that_table_reads(self, run_udcsit, small_dataset):
        run_udcsit("evaluate", small_dataset.directory, "--metric", "PSNR,ssim", "-o", "new/input.json")
        expected = evaluate(None, small_dataset.directory, progress=False)
        assert table("new/input.json").entries[0].mean == pytest.approx(expected.psnr)

    def test_default_table(self, run_udcsit):
        assert run_udcsit("table", "ours=runs/ours-*.json", "base=runs/base-*.json") == (
            0,
            "Method  Runs          PSNR              SSIM\n"
            "ours       3  27.00 ± 1.00*  0.6750 ± 0.0250*\n"
            "base       3  25.00 ± 0.50   0.6250 ± 0.0125\n\n"
            "Revision 0123456789ab, split validation, 4 pairs, protocol default.\n"
            "Mean ± standard deviation over runs.\n"
            "* marks the best.\n",
        )

    @pytest.mark.parametrize(
        "arguments",
        [
            "ours=runs/ours-0.json ours=runs/ours-1.json ours=runs/ours-2.json",
            "ours= runs/ours-0.json runs/ours-1.json runs/ours-2.json",
            "ours=runs/ours-*.json ours=runs/../runs/ours-1.json",
            "ours=**/ours-[012].json",
        ],
    )
    def test_equivalent_arguments_give_the_same_table(self, run_udcsit, arguments):
        assert run_udcsit("table", *arguments.split()) == run_udcsit("table", "ours=runs/ours-*.json")

    def test_copy_of_a_file_is_not_another_seed(self, run_udcsit, run_directory):
        shutil.copy(run_directory / "ours-0.json", run_directory / "ours-copy.json")
        _, output = run_udcsit("table", "ours=runs/ours-*.json")
        assert "3  27.00 ± 1.00" in output
        assert "identical scores count once" in output

    def test_files_without_names_are_methods(self, run_udcsit):
        _, output = run_udcsit("table", "runs/ours-0.json", "runs/base-1.json", "--metric", "psnr", "--json")
        assert {entry["method"]: entry["mean"] for entry in json.loads(output)["entries"]} == {
            "ours-0": 26,
            "base-1": 25,
        }

    def test_names_and_paths_may_contain_equals_signs_and_brackets(self, run_udcsit, tmp_path):
        save_scores(tmp_path / "lr=0.1/[x].json", make_scores(PSNR))
        assert re.search(r"^lr=0\.1 +25\.00", run_udcsit("table", "lr=0.1=lr=0.1/[x].json")[1], re.MULTILINE)
        assert re.search(r"^\[x\] +25\.00", run_udcsit("table", "lr=0.1/[x].json")[1], re.MULTILINE)

    @pytest.mark.parametrize(
        ("argument", "expected"),
        [
            ("all.json", {"input": 25, "s0": 26, "s1": 28}),
            ("ours=all.json", {"ours/input": 25, "ours/s0": 26, "ours/s1": 28}),
            ("ours=all.json::s*", {"ours": 27}),
        ],
    )
    def test_file_with_several_models(self, run_udcsit, tmp_path, argument, expected):
        offsets = {"input": 0, "s0": 1, "s1": 3}
        per_pair = {model: {"psnr": PSNR + offset} for model, offset in offsets.items()}
        save_scores(tmp_path / "all.json", make_scores(PSNR, per_pair=per_pair))
        _, output = run_udcsit("table", argument, "--json")
        assert {entry["method"]: entry["mean"] for entry in json.loads(output)["entries"]} == expected

    def test_file_without_per_pair_scores_gives_means_but_no_difference(self, run_udcsit, tmp_path):
        save_scores(tmp_path / "old.json", make_scores(PSNR + 4), pairs=None)
        arguments = ["table", "old=old.json", "ours=runs/ours-*.json"]
        assert "29.00*" in run_udcsit(*arguments)[1]
        assert "old.json has no per-pair scores" in run_udcsit(*arguments, "--baseline", "old")[0]

    def test_saved_means_over_different_pairs_are_rejected(self, run_udcsit, tmp_path):
        save_scores(tmp_path / "old.json", make_scores([np.inf, 20, 20, 20]), pairs=None)
        assert "over different pairs" in run_udcsit("table", "old.json", "runs/ours-0.json")[0]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("", "no runs were given"),
            ("ours=runs/typo-*.json", "no file matches 'runs/typo-*.json'"),
            ("ours=", "'ours' has no runs"),
            ("=runs/ours-0.json", "empty name"),
            ("ours=runs", "runs is a directory"),
            ("ours=runs/*.json base=runs/base-*.json", "base-0.json is a run of both 'ours' and 'base'"),
            ("runs/ours-0.json::other", "no model that matches 'other'; choose from model"),
            ("runs/ours-0.json --metric lpips", "choose from psnr, ssim"),
            ("runs/ours-0.json --group streak", "choose from All, Day, Night"),
            ("ours=runs/ours-0.json --baseline base", "choose from ours"),
            ("runs/ours-0.json --format html", "--format='html' is not valid"),
        ],
    )
    def test_invalid_arguments_get_a_message(self, run_udcsit, arguments, message):
        assert message in run_udcsit("table", *arguments.split())[0]

    def test_shell_expanded_glob_after_a_name_is_a_usage_error(self, run_udcsit):
        assert run_udcsit("table", "ours=runs/ours-0.json", "runs/ours-1.json") == (2, "")

    @pytest.mark.parametrize("content", [b"", b"PK\x03\x04\xff", b"[1]", b'{"lr": 0.1}', b'{"revision": "a', b"{\xff"])
    def test_file_that_is_not_a_scores_json_is_named(self, run_udcsit, run_directory, content):
        (run_directory / "ours-config.json").write_bytes(content)
        assert "ours-config.json is not a scores JSON" in run_udcsit("table", "ours=runs/ours-*.json")[0]

    def test_output_of_evaluate_is_read(self, run_udcsit, small_dataset, tmp_path):
        _, output = run_udcsit("evaluate", small_dataset.directory, "--json")
        (tmp_path / "input.json").write_text(output)
        expected = json.loads(output)["scores"]["input"]["All"]["psnr"]["mean"]
        assert get_entry(table(tmp_path / "input.json"), "input").mean == pytest.approx(expected)

    def test_twin_does_not_share_a_column_with_the_same_real_pairs(self, small_dataset, tmp_path):
        twin = simulate(small_dataset.directory, tmp_path / "twin", flares=["glare"]).output
        sources = {"real": small_dataset.directory, "twin": twin}
        runs = {name: evaluate(None, load_dataset(path, split="test").select([0])) for name, path in sources.items()}
        assert [scores.is_simulated for scores in runs.values()] == [False, True]
        assert len({entry.dataset for entry in table(runs).entries}) == 2

    def test_command_imports_neither_torch_nor_datasets(self, run_directory):
        command = [sys.executable, "-X", "importtime", "-m", "udcsit_builder", "table", run_directory / "ours-0.json"]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not re.search(r"\| +(torch|datasets|scipy|matplotlib)$", imports, re.MULTILINE)
