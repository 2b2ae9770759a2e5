"""Publishing to an S3 bucket, and the commands that read one."""

import hashlib
import json
import uuid
from types import SimpleNamespace

import datasets
import fsspec
import pytest

from support.pairs import assert_contains_pairs, make_source
from support.s3 import PUBLIC_BUCKET_NAME
from udcsit_builder import Credit, build, publish
from udcsit_builder.publishing import bucket_files
from udcsit_datasets import DatasetNotFoundError, UdcsitError, load_dataset
from udcsit_datasets.io.downloads import get_shard_cache_directory
from udcsit_datasets.io.remote import RemoteStore
from udcsit_datasets.io.revisions import locate_revision


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The directories and pairs of two datasets that have the same train split and different test splits."""
    directory = tmp_path_factory.mktemp("versions")
    train_pairs = make_source(directory / "source/train", [1])
    versions = []
    test_pairs = {}
    for pair_id in (2, 3):
        test_pairs |= make_source(directory / "source/test", [pair_id])
        output = build(directory / "source", directory / str(pair_id), align="none").output
        versions.append(SimpleNamespace(directory=output, pairs=train_pairs | test_pairs))
    return versions


@pytest.fixture
def filesystem(s3_options):
    return fsspec.filesystem("s3", **s3_options, use_listings_cache=False)


@pytest.fixture
def public_url(bucket_url, filesystem):
    """An unused URL in a bucket that can be read without credentials."""
    filesystem.makedirs(PUBLIC_BUCKET_NAME, exist_ok=True)
    return f"s3://{PUBLIC_BUCKET_NAME}/{uuid.uuid4().hex}"


def find_shard(filesystem, url, tag, split):
    (path,) = filesystem.glob(f"{url}/revisions/{tag}/{split}/*.arrow")
    return path


def flip_bit(filesystem, path):
    content = bytearray(filesystem.cat_file(path))
    content[-999] ^= 1
    filesystem.pipe_file(path, bytes(content))


def assert_tag_has_dataset_files(filesystem, url, tag, directory):
    """Assert that the tag has the shards and JSON files of the dataset in `directory`."""
    for path in [*directory.glob("*/*.arrow"), *directory.glob("[a-z]*/*.json"), *directory.glob("*.json")]:
        assert filesystem.cat_file(f"{url}/revisions/{tag}/{path.relative_to(directory)}") == path.read_bytes(), path


def read_tag_list(filesystem, url):
    return filesystem.cat_file(f"{url}/revisions/.tags").decode().split()


def run_before_write(monkeypatch, filename, callback):
    """Call `callback` once, immediately before the next write of a small file called `filename`."""
    write_file = bucket_files.write_file

    def intercept_write(store, path, *arguments, **options):
        if path == filename:
            monkeypatch.setattr(bucket_files, "write_file", write_file)
            callback()
        write_file(store, path, *arguments, **options)

    monkeypatch.setattr(bucket_files, "write_file", intercept_write)


def interrupt_publication(monkeypatch, filename, directory, url, tag):
    def raise_interrupt():
        raise KeyboardInterrupt

    run_before_write(monkeypatch, filename, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish(directory, url, tag=tag)


def test_published_tag_opens_with_upstream_loader(versions, bucket_url, filesystem, tmp_path):
    assert publish(versions[0].directory, bucket_url, tag="v1").status == "published"
    filesystem.get(f"{bucket_url}/revisions/v1", str(tmp_path / "copy"), recursive=True)
    assert_contains_pairs(datasets.load_from_disk(tmp_path / "copy"), versions[0].pairs)


def test_dry_run_counts_bytes_and_writes_nothing(versions, bucket_url, filesystem):
    result = publish(versions[0].directory, bucket_url, tag="v1", dry_run=True)
    assert result.status == "planned"
    assert result.bytes_sent == sum(path.stat().st_size for path in versions[0].directory.glob("*/*.arrow"))
    assert filesystem.find(bucket_url) == []


def test_existing_tag_is_unchanged_or_rejected(small_dataset, versions, published_bucket_url, s3_options):
    options = {"tag": "v1", "storage_options": s3_options}
    assert publish(small_dataset.directory, published_bucket_url, **options).status == "unchanged"
    with pytest.raises(UdcsitError, match="tags never move"):
        publish(versions[0].directory, published_bucket_url, **options)


def test_second_tag_uploads_only_new_shards(versions, bucket_url, filesystem, monkeypatch):
    publish(versions[0].directory, bucket_url, tag="v1")
    downloaded_paths = []
    download_file = RemoteStore.download_file

    def record_download(store, path, destination):
        downloaded_paths.append(path)
        download_file(store, path, destination)

    monkeypatch.setattr(RemoteStore, "download_file", record_download)
    result = publish(versions[1].directory, bucket_url, tag="v2")
    assert (result.shards_sent, result.changes) == (3, ["Added (1): 3"])
    assert result.remarks == ["Copied 3 shards from earlier tags on the server"]
    assert all(path.startswith("annotations/") for path in downloaded_paths)
    assert read_tag_list(filesystem, bucket_url) == ["v2", "v1"]
    assert_tag_has_dataset_files(filesystem, bucket_url, "v2", versions[1].directory)


def test_corrupt_shard_of_earlier_tag_is_not_copied(versions, bucket_url, filesystem):
    publish(versions[0].directory, bucket_url, tag="v1")
    flip_bit(filesystem, find_shard(filesystem, bucket_url, "v1", "train"))
    result = publish(versions[1].directory, bucket_url, tag="v2")
    assert "Found corrupt shards in v1" in result.remarks[-1]
    assert_tag_has_dataset_files(filesystem, bucket_url, "v2", versions[1].directory)


@pytest.mark.parametrize("filename", [".reserved", "manifest.json"])
def test_interrupted_publish_has_no_tag_and_resumes(versions, bucket_url, filesystem, monkeypatch, filename):
    interrupt_publication(monkeypatch, filename, versions[0].directory, bucket_url, "v1")
    with pytest.raises(DatasetNotFoundError):
        locate_revision(bucket_url, "v1")
    flip_bit(filesystem, find_shard(filesystem, bucket_url, "v1", "train"))
    assert publish(versions[0].directory, bucket_url, tag="v1").shards_sent == 1
    assert_tag_has_dataset_files(filesystem, bucket_url, "v1", versions[0].directory)


@pytest.mark.parametrize(("next_tag", "expected_tags"), [("v1", ["v1"]), ("v0", ["v0", "v1"])])
def test_unlisted_first_tag_loads_and_next_publish_lists_it(
    versions, bucket_url, filesystem, monkeypatch, next_tag, expected_tags
):
    interrupt_publication(monkeypatch, ".tags", versions[0].directory, bucket_url, "v1")
    assert_contains_pairs(load_dataset(bucket_url, revision="v1"), versions[0].pairs)
    publish(versions[0].directory, bucket_url, tag=next_tag)
    assert read_tag_list(filesystem, bucket_url) == expected_tags


def test_losing_publisher_does_not_overwrite_metadata_of_tag(versions, bucket_url, filesystem, monkeypatch):
    run_before_write(monkeypatch, ".reserved", lambda: publish(versions[1].directory, bucket_url, tag="v1"))
    with pytest.raises(UdcsitError, match="tags never move"):
        publish(versions[0].directory, bucket_url, tag="v1")
    assert_tag_has_dataset_files(filesystem, bucket_url, "v1", versions[1].directory)


def test_reserved_tag_rejects_other_content_until_its_directory_is_deleted(
    versions, bucket_url, filesystem, monkeypatch
):
    interrupt_publication(monkeypatch, "manifest.json", versions[0].directory, bucket_url, "v1")
    with pytest.raises(UdcsitError, match=f"delete {bucket_url}/revisions/v1/"):
        publish(versions[1].directory, bucket_url, tag="v1")
    filesystem.rm(f"{bucket_url}/revisions/v1", recursive=True)
    assert publish(versions[1].directory, bucket_url, tag="v1").status == "published"


def test_overwritten_tag_list_entry_is_restored(versions, bucket_url, filesystem, monkeypatch):
    run_before_write(monkeypatch, ".tags", lambda: publish(versions[1].directory, bucket_url, tag="b"))
    publish(versions[0].directory, bucket_url, tag="a")
    assert sorted(read_tag_list(filesystem, bucket_url)) == ["a", "b"]


def test_bucket_is_source_of_publish(small_dataset, published_bucket_url, s3_options, tmp_path):
    publish(f"{published_bucket_url}@v1", (tmp_path / "lab").as_uri(), tag="copy", storage_options=s3_options)
    assert_contains_pairs(datasets.load_from_disk(tmp_path / "lab/revisions/copy"), small_dataset.pairs)


def test_publish_to_other_fsspec_url(versions):
    url = f"memory://{uuid.uuid4().hex}/lab"
    publish(versions[0].directory, url, tag="v1")
    assert publish(versions[1].directory, url, tag="v2").shards_sent == 3
    assert_contains_pairs(load_dataset(url), versions[1].pairs)


def test_publish_rejects_dataset_as_target(versions, published_bucket_url, s3_options):
    with pytest.raises(UdcsitError, match="is a dataset itself"):
        publish(versions[0].directory, f"{published_bucket_url}/revisions/v1", tag="v2", storage_options=s3_options)


def test_wrong_credentials_are_reported_without_secret(versions, published_bucket_url, s3_options):
    options = s3_options | {"secret": "incorrect-secret"}
    with pytest.raises(UdcsitError, match="access was denied") as error:
        publish(versions[0].directory, published_bucket_url, tag="v2", storage_options=options)
    assert "incorrect-secret" not in str(error.value)


def test_verify_lists_remote_corruption_despite_cache_and_its_advice_repairs_it(
    versions, bucket_url, filesystem, run_udcsit
):
    assert run_udcsit("publish", versions[0].directory, bucket_url, "--tag", "v1")[0] == 0
    load_dataset(bucket_url)
    corrupt_path = find_shard(filesystem, bucket_url, "v1", "train")
    missing_path = find_shard(filesystem, bucket_url, "v1", "test")
    flip_bit(filesystem, corrupt_path)
    filesystem.rm([missing_path, f"{bucket_url}/revisions/v1/test/state.json"])

    exit_code, output = run_udcsit("verify", bucket_url)
    *errors, advice = output.splitlines()
    assert exit_code == 1
    assert errors == [
        f"s3://{corrupt_path}: corrupt shard: its SHA-256 does not match the manifest",
        f"s3://{missing_path}: corrupt shard: the file is missing",
        f"{bucket_url}/revisions/v1/test/state.json: the file is missing",
    ]
    repair_arguments = advice.partition(": udcsit ")[2].replace("DATASET", str(versions[0].directory)).split()
    assert "Would repair 3 corrupt files of v1" in run_udcsit(*repair_arguments, "--dry-run")[1]
    assert "Repaired 3 corrupt files of v1" in run_udcsit(*repair_arguments)[1]
    assert_tag_has_dataset_files(filesystem, bucket_url, "v1", versions[0].directory)


@pytest.mark.usefixtures("bucket_url")
def test_verify_keeps_no_downloads(published_bucket_url, run_udcsit, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    assert run_udcsit("verify", published_bucket_url)[0] == 0
    assert get_shard_cache_directory().is_relative_to(tmp_path)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.usefixtures("bucket_url")
@pytest.mark.parametrize("command", ["info", "evaluate --split test"])
def test_command_prints_same_result_as_for_directory(small_dataset, published_bucket_url, run_udcsit, command):
    exit_code, output = run_udcsit(*command.split(), f"{published_bucket_url}@v1", "--json")
    assert exit_code == 0
    assert json.loads(output) == json.loads(run_udcsit(*command.split(), small_dataset.directory, "--json")[1])


@pytest.mark.usefixtures("bucket_url")
def test_diff_compares_bucket_with_directory(revised_dataset, published_bucket_url, run_udcsit):
    _, output = run_udcsit("diff", published_bucket_url, revised_dataset.directory)
    assert output.splitlines()[-1] == "1 added, 1 removed, 1 relabelled, 1 changed pixels, 0 changed maps"


def test_multipart_etag_identifies_file(tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_files, "_MULTIPART_CHUNK_BYTES", 4)
    path = tmp_path / "file"
    path.write_bytes(b"abcdef")
    digest = hashlib.md5(hashlib.md5(b"abcd").digest() + hashlib.md5(b"ef").digest()).hexdigest()
    listed_file = bucket_files.ListedFile(6, f"{digest}-2")
    assert listed_file.matches_file_etag(path)
    path.write_bytes(b"abcdeg")
    assert not listed_file.matches_file_etag(path)


def test_unknown_licence_is_not_uploaded_to_a_public_bucket(versions, public_url, filesystem, s3_options):
    with pytest.raises(UdcsitError, match=r"read without credentials.*licence of some pairs is unknown"):
        publish(versions[0].directory, public_url, tag="v1", storage_options=s3_options)
    assert [path.rpartition("/")[2] for path in filesystem.find(public_url)] == [".probe"]


def test_public_bucket_accepts_only_rehostable_pairs(versions, public_url, tmp_path):
    credit = Credit(name="Halls", authors="Our lab", license="cc0-1.0", rehostable=True)
    build(versions[0].directory, tmp_path / "open", credit=credit)
    build(versions[0].directory, tmp_path / "restricted", credit=credit.model_copy(update={"rehostable": False}))
    assert publish(tmp_path / "open", public_url, tag="v1").status == "published"
    for dry_run in (True, False):
        with pytest.raises(UdcsitError, match="no right to re-host Halls was granted; use a private bucket"):
            publish(tmp_path / "restricted", public_url, tag="v2", dry_run=dry_run)
