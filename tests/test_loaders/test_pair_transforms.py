"""`InputOnly` and `RandomMixUp`."""

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from udcsit_datasets import UdcsitError
from udcsit_loaders import patch_loader
from udcsit_loaders.transforms import InputOnly, RandomMixUp, normalize


@pytest.fixture(scope="module")
def load_batch(small_dataset):
    """A function that returns the first batch, with maps, of a loader with the given options."""
    return lambda **options: next(iter(patch_loader(small_dataset.directory, size=32, maps=True, **options)))


def test_input_only_adds_noise_to_input_and_keeps_gt(load_batch):
    clean_batch = load_batch()
    noisy_batch = load_batch(transform=InputOnly(v2.GaussianNoise(sigma=0.05, clip=False)))
    assert noisy_batch["gt"].equal(clean_batch["gt"])
    assert noisy_batch["flare_map"].equal(clean_batch["flare_map"])
    assert (noisy_batch["lq"] - clean_batch["lq"]).std() == pytest.approx(0.05, rel=0.02)


def test_input_only_noise_depends_only_on_loader_seed(load_batch):
    transform = InputOnly(v2.GaussianNoise())
    expected = load_batch(transform=transform)["lq"]
    torch.manual_seed(1)
    assert load_batch(transform=transform, num_workers=1)["lq"].equal(expected)


def test_flip_after_input_only_applies_to_input_that_became_plain_tensor(load_batch):
    batch = load_batch()
    flip = v2.RandomHorizontalFlip(1)
    output = v2.Compose([InputOnly(lambda lq: torch.from_numpy(lq.numpy())), flip])(batch)
    assert output["lq"].equal(flip(batch)["lq"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: InputOnly(v2.GaussianNoise), "pass one instance"),
        (lambda: InputOnly(abs)(torch.zeros(4, 8, 8), torch.zeros(4, 8, 8)), "one dict"),
        (lambda: InputOnly(torch.Tensor.numpy)({"lq": torch.zeros(4, 8, 8)}), "must be a tensor"),
        (lambda: RandomMixUp(alpha=0), "alpha=0"),
        (lambda: RandomMixUp(p=2), "p=2"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(UdcsitError, match=message):
        call()


def test_mixup_blends_frames_maps_and_coverages_with_same_weights(load_batch):
    batch = load_batch(focus="flare")
    output = RandomMixUp()(batch)
    blended_names = [name for name in batch if name in ("lq", "gt") or name.endswith(("_map", "_cover"))]
    for name in blended_names:
        assert type(output[name]) is type(batch[name])
        for index, (partner, weight) in enumerate(zip(output["mixup_index"], output["mixup_weight"], strict=True)):
            expected = (1 - weight) * batch[name][index] + weight * batch[name][partner]
            torch.testing.assert_close(output[name][index], expected)
    assert all(output[name] is batch[name] for name in batch.keys() - blended_names)


@given(batch_size=st.integers(1, 9), p=st.sampled_from([0, 0.5, 1]), seed=st.integers(0, 99))
def test_mixup_keeps_own_patch_dominant_and_intersects_masks(batch_size, p, seed):
    torch.manual_seed(seed)
    one_hot_frames = torch.eye(batch_size)[..., None, None]
    output = RandomMixUp(p=p)({"lq": one_hot_frames, "mask": 1 - one_hot_frames[..., 0].byte()})
    contributions = output["lq"][..., 0, 0]
    torch.testing.assert_close(contributions.sum(1), torch.ones(batch_size))
    assert (contributions.diagonal() >= 0.5).all()
    assert output["mask"][..., 0].bool().equal(contributions == 0)


def test_mixup_weights_follow_folded_beta_distribution():
    torch.manual_seed(0)
    weights = RandomMixUp(alpha=2, p=0.7)({"lq": torch.zeros(4000, 1, 1, 1)})["mixup_weight"]
    assert (weights > 0).float().mean() == pytest.approx(0.7, abs=0.03)
    assert scipy.stats.kstest(weights[weights > 0], lambda x: 2 * scipy.stats.beta.cdf(x, 2, 2)).pvalue > 0.01


def test_mixup_is_reproducible_with_torch_seed(load_batch):
    def mix_with_seed(seed):
        torch.manual_seed(seed)
        return RandomMixUp()(load_batch())["lq"]

    assert mix_with_seed(0).equal(mix_with_seed(0))
    assert not mix_with_seed(0).equal(mix_with_seed(1))


def test_mixup_keeps_batch_on_its_device(load_batch):
    output = RandomMixUp()(load_batch(device="meta"))
    assert all(value.is_meta for value in output.values() if torch.is_tensor(value))


def test_mixup_accepts_raw_batch_only_after_normalization(load_batch):
    raw_batch = load_batch(raw=True)
    with pytest.raises(UdcsitError, match=r"apply `transforms\.normalize` first"):
        RandomMixUp()(raw_batch)
    assert RandomMixUp(p=0)(normalize(raw_batch))["lq"].equal(load_batch()["lq"])


def test_mixup_as_loader_transform_is_rejected(load_batch):
    with pytest.raises(UdcsitError, match="Apply it in the training loop"):
        load_batch(transform=RandomMixUp())
