"""`RandomFlare` adds a simulated lamp and its flare to patches."""

import pytest
import torch
from torchvision.transforms import v2

from support.displays import make_display
from udcsit_datasets import UdcsitError
from udcsit_loaders import patch_loader
from udcsit_loaders.transforms import RandomDihedral, RandomFlare

MAP_NAMES = ("flare", "glare", "shimmer", "streak", "saturated")


def make_batch(patch_count=40, channel_count=4):
    frames = torch.full((patch_count, channel_count, 48, 48), 0.1)
    maps = {f"{name}_map": torch.zeros(patch_count, 1, 48, 48) for name in MAP_NAMES}
    coverages = {f"{name}_cover": torch.zeros(patch_count) for name in MAP_NAMES}
    return {"lq": frames, "gt": frames.clone(), **maps, **coverages}


def add_flare(batch, display=None, **options):
    torch.manual_seed(0)
    return RandomFlare(display or make_display(), p=1, **options)(batch)


def load_first_batch(train_split, transform, **options):
    return next(iter(patch_loader(train_split, size=48, batch_size=12, transform=transform, seed=3, **options)))


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_gt_gets_only_the_lamp_and_the_input_also_its_flare(channel_count):
    batch = add_flare(make_batch(channel_count=channel_count))
    assert (batch["gt"] != 0.1).float().mean() < 0.02 < 0.3 < (batch["lq"] > 0.11).float().mean()
    assert (batch["lq"][batch["gt"] == 1] == 1).all()
    assert batch["lq"].max() == batch["gt"].max() == 1


def test_lamp_may_lie_outside_the_patch():
    batch = add_flare(make_batch())
    has_lamp = (batch["gt"] != 0.1).flatten(1).any(dim=1)
    has_flare = batch["lq"].flatten(1).amax(dim=1) > 0.12
    assert (has_flare & ~has_lamp).any()
    assert (has_flare & has_lamp).any()


def test_streak_alone_has_the_direction_of_the_displays_streak():
    batch = add_flare(make_batch(), types=["streak"])
    assert batch["glare_map"].max() == 0
    streaks = batch["streak_map"][:, 0] > 0.5
    assert streaks.any(dim=1).sum() > 2.5 * streaks.any(dim=2).sum() > 0


def test_flare_is_proportional_to_the_energy():
    faint, bright = (add_flare(make_batch(), energy=energy)["lq"] - 0.1 for energy in (0.1, 0.2))
    is_flare = bright < 0.05
    is_flare &= add_flare(make_batch())["gt"] == 0.1
    torch.testing.assert_close(bright[is_flare], 2 * faint[is_flare], atol=1e-5, rtol=0)


def test_flare_is_added_in_linear_light_to_gamma_encoded_frames():
    linear = add_flare(make_batch())["lq"]
    encoded_batch = {name: make_batch()[name] ** (1 / 2.2) for name in ("lq", "gt")}
    encoded = add_flare(encoded_batch, make_display(gamma=2.2))["lq"]
    torch.testing.assert_close(encoded**2.2, linear, atol=1e-4, rtol=0)


def test_batch_is_not_modified_in_place():
    batch = make_batch()
    add_flare(batch)
    torch.testing.assert_close(batch, make_batch())


def test_coverages_of_a_batch_are_the_means_of_its_new_maps():
    batch = add_flare(make_batch())
    assert batch["flare_cover"].max() > 0.05
    for name in MAP_NAMES:
        torch.testing.assert_close(batch[f"{name}_cover"], batch[f"{name}_map"].mean(dim=(1, 2, 3)))


def test_loader_coverages_include_the_flare_with_and_without_maps(train_split):
    transform = v2.Compose([RandomFlare(make_display(), p=1), RandomDihedral()])
    with_maps = load_first_batch(train_split, transform, maps=True)
    without_maps = load_first_batch(train_split, transform)
    stored_coverage = load_first_batch(train_split, None)["glare_cover"]
    expected = with_maps["glare_map"].mean(dim=(1, 2, 3)).as_subclass(torch.Tensor)
    assert expected.mean() > stored_coverage.mean() + 0.02
    torch.testing.assert_close(with_maps["glare_cover"], expected, atol=0.02, rtol=0)
    assert without_maps["glare_cover"].mean().item() == pytest.approx(expected.mean().item(), abs=0.02)
    assert without_maps.keys() == load_first_batch(train_split, None).keys()


def test_loader_gives_the_same_flare_with_workers(train_split, tmp_path):
    make_display().save(tmp_path / "display.npz")
    transform = RandomFlare(tmp_path / "display.npz")
    batches = [load_first_batch(train_split, transform, num_workers=count) for count in (0, 1)]
    assert torch.equal(batches[0]["lq"], batches[1]["lq"])
    assert not torch.equal(batches[0]["lq"], load_first_batch(train_split, None)["lq"])


def test_raw_values_are_rejected(train_split):
    with pytest.raises(UdcsitError, match="without raw=True"):
        load_first_batch(train_split, RandomFlare(make_display()), raw=True)


@pytest.mark.parametrize("options", [{"types": ["halo"]}, {"types": []}, {"p": 2}, {"energy": 0}, {"frame_length": 0}])
def test_invalid_argument_is_named(options):
    with pytest.raises(UdcsitError, match=next(iter(options))):
        RandomFlare(make_display(), **options)
