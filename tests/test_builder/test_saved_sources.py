"""Building from the output of `save_to_disk` keeps each pair's credit, and rejects modified frames."""

import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest

from support.pairs import make_source
from udcsit_builder import Credit, build, export, publish
from udcsit_datasets import UdcsitError, load_dataset

LAB_A = Credit(name="Own captures", authors="Lab A", license="cc-by-nc-sa-4.0", rehostable=True)
LAB_B = Credit(name="Own captures", authors="Lab B", license="cc0-1.0", rehostable=False)
EXPECTED_CREDITS = {"1": [LAB_A], "2": [LAB_A], "3": [LAB_B], "4": [LAB_B], "5": [], "6": []}


@pytest.fixture(scope="module")
def datasets_directory(tmp_path_factory):
    """A directory with the datasets `a`, `b` and `unlicensed`, and their union `all`."""
    directory = tmp_path_factory.mktemp("labs")
    for name, pair_ids, credit in (("a", (1, 2), LAB_A), ("b", (3, 4), LAB_B), ("unlicensed", (5, 6), None)):
        make_source(directory / f"{name}-source", pair_ids, size=(32, 32))
        build(directory / f"{name}-source", directory / name, align="none", credit=credit)
    build([directory / name for name in ("a", "b", "unlicensed")], directory / "all")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_train_splits(datasets_directory, *names):
    """Return the concatenated training splits of the datasets `names`."""
    return datasets.concatenate_datasets([load_dataset(datasets_directory / name, split="train") for name in names])


def get_credits(summary):
    """Return the credits of each pair of a build, by id."""
    manifest = summary.manifest
    return {pair.id: manifest.origins[pair.origin].credits for pair in manifest.pairs}


def save_and_build(dataset, **options):
    dataset.save_to_disk("saved")
    return build("saved", **options)


def save_in_earlier_format(dataset):
    """Save without `credit_groups`, which the provenance of earlier versions lacks."""

    def remove_credit_groups(match):
        provenance = json.loads(match[0])
        del provenance["credit_groups"]
        return json.dumps(provenance)

    dataset.save_to_disk("saved")
    for path in Path("saved").rglob("dataset_info.json"):
        info = json.loads(path.read_text())
        info["description"] = re.sub(r"\{.*\}", remove_credit_groups, info["description"])
        path.write_text(json.dumps(info))


ROW_OPERATIONS = {
    "none": lambda dataset: dataset,
    "filter": lambda dataset: dataset.filter(lambda pair_id: int(pair_id) % 2, input_columns="id"),
    "select": lambda dataset: dataset.select([5, 0, 2]),
    "shuffle": lambda dataset: dataset.shuffle(seed=0),
    "train_test_split": lambda dataset: dataset.train_test_split(0.5, seed=0),
}


@pytest.mark.parametrize("names", [["all"], ["a", "b", "unlicensed"]], ids=["merged", "concatenated"])
@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_each_pair_keeps_its_credit(datasets_directory, names, operation):
    dataset = ROW_OPERATIONS[operation](load_train_splits(datasets_directory, *names))
    credits = get_credits(save_and_build(dataset))
    assert credits == {pair_id: EXPECTED_CREDITS[pair_id] for pair_id in credits}


def test_upstream_load_from_disk_keeps_each_credit(datasets_directory):
    assert get_credits(save_and_build(datasets.load_from_disk(datasets_directory / "all"))) == EXPECTED_CREDITS


def test_renamed_pair_keeps_its_credit(datasets_directory):
    renamed = load_train_splits(datasets_directory, "all").map(
        lambda pair_id: {"id": f"x{pair_id}"}, input_columns="id"
    )
    expected = {f"x{pair_id}": credits for pair_id, credits in EXPECTED_CREDITS.items()}
    assert get_credits(save_and_build(renamed)) == expected


def test_public_publish_rejects_concatenated_unlicensed_pairs(datasets_directory, hub, repo_id):
    summary = save_and_build(load_train_splits(datasets_directory, "a", "unlicensed"))
    with pytest.raises(UdcsitError, match="licence of some pairs is unknown"):
        publish(summary.output, repo_id, tag="v1", public=True)


def test_rows_without_provenance_gain_no_license(datasets_directory):
    unlicensed = load_train_splits(datasets_directory, "unlicensed")
    unlicensed.info.description = ""
    dataset = datasets.concatenate_datasets([load_train_splits(datasets_directory, "a"), unlicensed])
    credits = get_credits(save_and_build(dataset))
    assert credits["1"] == [LAB_A]
    assert not any(credit.license for credit in credits["5"])


def test_unlicensed_pair_added_to_a_saved_source_gains_no_license(datasets_directory):
    save_and_build(load_train_splits(datasets_directory, "a"))
    assert get_credits(save_and_build(load_train_splits(datasets_directory, "a", "unlicensed")))["5"] == []


def test_unlicensed_pair_of_an_export_gains_no_license(datasets_directory):
    export(datasets_directory / "all", "exported")
    assert get_credits(build([datasets_directory / "a", "exported"])) == EXPECTED_CREDITS


def test_new_pair_merged_with_pairs_of_two_owners_gains_no_license(datasets_directory):
    make_source(Path("source"), [1, 2, 3, 7], size=(32, 32))
    assert get_credits(build([datasets_directory / "all", "source"]))["7"] == []


def test_credit_argument_applies_only_to_unlicensed_saved_pairs(datasets_directory):
    credit = LAB_A.model_copy(update={"authors": "Lab C", "license": "mit"})
    credits = get_credits(save_and_build(load_train_splits(datasets_directory, "all"), credit=credit))
    assert credits == EXPECTED_CREDITS | {"5": [credit], "6": [credit]}


def test_credit_argument_updates_only_pairs_of_the_same_authors(datasets_directory):
    credit = LAB_A.model_copy(update={"license": "mit"})
    credits = get_credits(build([datasets_directory / "a", datasets_directory / "b"], credit=credit))
    assert credits == {"1": [credit], "2": [credit], "3": [LAB_B], "4": [LAB_B]}


def test_credit_argument_for_pairs_of_two_other_owners_is_rejected(datasets_directory):
    with pytest.raises(UdcsitError, match="several owners"):
        build(
            [datasets_directory / "a", datasets_directory / "b"], credit=LAB_A.model_copy(update={"authors": "Lab C"})
        )


@pytest.mark.parametrize("names", [["all"], ["a", "b"], ["a", "unlicensed"]], ids="+".join)
def test_earlier_format_with_mixed_credits_grants_no_license(datasets_directory, names):
    save_in_earlier_format(load_train_splits(datasets_directory, *names))
    assert build("saved").manifest.license == "unknown"


def test_earlier_format_with_rows_without_provenance_grants_no_license(datasets_directory):
    unlicensed = load_train_splits(datasets_directory, "unlicensed")
    unlicensed.info.description = ""
    save_in_earlier_format(datasets.concatenate_datasets([load_train_splits(datasets_directory, "a"), unlicensed]))
    assert build("saved").manifest.license == "unknown"


def test_earlier_format_keeps_authors_and_restrictions(datasets_directory):
    save_in_earlier_format(load_train_splits(datasets_directory, "a", "b"))
    (credit,) = build("saved").manifest.credits
    assert credit.authors == "possibly Lab A; Lab B"
    assert credit.rehostable is False


@pytest.mark.parametrize("operation", ["shuffle", "train_test_split"])
def test_earlier_format_keeps_the_only_license_of_a_complete_split(datasets_directory, operation):
    save_in_earlier_format(ROW_OPERATIONS[operation](load_train_splits(datasets_directory, "a")))
    assert build("saved").manifest.credits == [LAB_A]


def test_saving_again_replaces_an_unverified_credit(datasets_directory):
    save_in_earlier_format(load_train_splits(datasets_directory, "all"))
    build("saved")
    assert get_credits(save_and_build(load_train_splits(datasets_directory, "all"))) == EXPECTED_CREDITS


FRAME_MODIFICATIONS = {
    "scaled": lambda row: {column: row[column] // 4 for column in ("lq", "gt")},
    "flipped": lambda row: {column: np.flip(row[column], -1) for column in ("lq", "gt")},
    "last GT only": lambda row: {"gt": row["gt"] // 2 if row["id"] == "2" else row["gt"]},
}


@pytest.mark.parametrize("modification", FRAME_MODIFICATIONS)
def test_frames_modified_by_map_are_rejected(datasets_directory, modification):
    with pytest.raises(UdcsitError, match=r"saved/data-.*pixel_hash"):
        save_and_build(load_train_splits(datasets_directory, "a").map(FRAME_MODIFICATIONS[modification]))


def test_rows_without_pixel_hash_are_rejected(datasets_directory):
    with pytest.raises(UdcsitError, match="lacks the columns pixel_hash"):
        save_and_build(load_train_splits(datasets_directory, "a").remove_columns("pixel_hash"))
