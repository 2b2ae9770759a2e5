"""Loading, sampling and scoring a dataset in an S3 bucket."""

import numpy as np
import pytest
import s3fs
import torch

from support.pairs import assert_contains_pairs
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.io.remote import RemoteStore
from udcsit_loaders import evaluate, patch_loader


@pytest.fixture
def remote_options(s3_options, tmp_path):
    """The keyword arguments that open v1 with an empty cache."""
    return {"revision": "v1", "storage_options": s3_options, "cache_dir": tmp_path}


def test_load_dataset_returns_source_pairs(small_dataset, published_bucket_url, remote_options):
    assert_contains_pairs(load_dataset(published_bucket_url, **remote_options), small_dataset.pairs)


def test_stream_yields_source_pairs(small_dataset, published_bucket_url, remote_options):
    rows = list(load_dataset(published_bucket_url, split="test", streaming=True, **remote_options))
    assert [row["id"] for row in rows] == ["47", "48"]
    for row in rows:
        np.testing.assert_array_equal([row["gt"], row["lq"]], small_dataset.pairs[row["id"]])


@pytest.mark.parametrize("worker_count", [0, 2])
def test_patches_equal_local_patches(train_split, published_bucket_url, remote_options, worker_count):
    options = {"size": 16, "batch_size": 4, "num_samples": 12, "seed": 3}
    batches = patch_loader(published_bucket_url, **options, **remote_options, num_workers=worker_count)
    for batch, expected_batch in zip(batches, patch_loader(train_split, **options), strict=True):
        assert batch["id"] == expected_batch["id"]
        assert torch.equal(batch["lq"], expected_batch["lq"])
        assert torch.equal(batch["gt"], expected_batch["gt"])


def test_scores_equal_local_scores(small_dataset, published_bucket_url, remote_options):
    scores = evaluate(None, published_bucket_url, split="test", **remote_options, progress=False)
    assert scores.to_json() == evaluate(None, small_dataset.directory, split="test", progress=False).to_json()


@pytest.mark.parametrize("open_dataset", [load_dataset, patch_loader])
def test_wrong_credentials_are_reported_without_secret(published_bucket_url, s3_options, open_dataset):
    with pytest.raises(UdcsitError, match="access was denied") as error:
        open_dataset(published_bucket_url, storage_options=s3_options | {"secret": "incorrect-secret"})
    assert "incorrect-secret" not in str(error.value)


@pytest.mark.parametrize("is_signature_valid", [True, False])
def test_s3_client_requests_ranges_only_if_the_signed_url_fails(
    train_split, published_bucket_url, remote_options, monkeypatch, is_signature_valid
):
    client_ranges = []
    request_range = RemoteStore._request_range
    sign_url = s3fs.S3FileSystem._url

    def record_range(*arguments):
        client_ranges.append(arguments[-2:])
        return request_range(*arguments)

    async def sign_url_incorrectly(*arguments):
        return (await sign_url(*arguments)).replace("Signature=", "Signature=0")

    monkeypatch.setattr(RemoteStore, "_request_range", record_range)
    if not is_signature_valid:
        monkeypatch.setattr(s3fs.S3FileSystem, "_url", sign_url_incorrectly)
    options = {"size": 32, "batch_size": 2, "num_samples": 2}
    (batch,) = patch_loader(published_bucket_url, max_cache_bytes=0, **options, **remote_options)
    (expected_batch,) = patch_loader(train_split, **options)
    assert torch.equal(batch["lq"], expected_batch["lq"])
    assert bool(client_ranges) != is_signature_valid


def test_unwritable_cache_directory_is_named(published_bucket_url, s3_options, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UdcsitError, match=r"file/.*cannot write to the cache.*pass another cache_dir"):
        patch_loader(published_bucket_url, storage_options=s3_options, cache_dir=tmp_path / "file")
