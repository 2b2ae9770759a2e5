"""recipes.py trains on simulated pairs, on a twin and with added flare, and tabulates the real validation scores."""

import json
import sys

import pytest

import recipes
import train
from support.displays import make_display
from support.pairs import SIZE


def test_recipe_is_scored_on_the_real_validation_split(small_dataset, tmp_path, monkeypatch, capsys):
    make_display(SIZE).save(tmp_path / "display.npz")
    monkeypatch.setitem(recipes.RECIPES, "mixture", "--train-on {real} {calibrated-twin} --flare {display}")
    arguments = [small_dataset.directory, "-o", tmp_path, "--seeds", 1, "--jobs", 2, "--only", "mixture"]
    training_options = ["--sizes", "32/4", "--epochs", 1, "--samples", 16]
    monkeypatch.setattr(sys, "argv", ["recipes.py", *map(str, [*arguments, "--", *training_options])])
    recipes.main(recipes.parse_arguments())

    baseline, mixture = (
        json.loads((tmp_path / f"runs/{name}-seed0.json").read_text()) for name in ("uniform", "mixture")
    )
    assert mixture["revision"] == baseline["revision"]
    assert mixture != baseline
    assert "| mixture" in capsys.readouterr().out


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_recipe_has_valid_training_options(name, monkeypatch):
    options = f"{recipes.PREVIEW_OPTIONS} {recipes.BASELINE_OPTIONS} {recipes.RECIPES[name]}".split()
    monkeypatch.setattr(sys, "argv", ["train.py", "udcsit", *options])
    args = train.parse_arguments()
    train.resolve_options(args)
    assert args.sizes == [(128, 3)]


def test_default_training_options_are_the_best_recipe(monkeypatch):
    def resolve_recipe(options):
        monkeypatch.setattr(sys, "argv", ["train.py", "udcsit", *options.split()])
        args = train.parse_arguments()
        train.resolve_options(args)
        return args.focus or train.DEFAULT_FOCUS, args.loss, args.flare_weight, args.flips

    assert resolve_recipe("") == resolve_recipe(f"{recipes.BASELINE_OPTIONS} {recipes.RECIPES['l2-flare-33-no-flips']}")
