"""Publishing to and loading from the Hub, with the real client and a mock server."""

import copy
import itertools
import os
import re
import threading
import time
import zlib
from contextlib import suppress
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest

from support.downloads import make_feng_s
from support.hub import MockHub
from support.pairs import assert_contains_pairs, make_pair, make_source, read_directory, run_python
from udcsit_builder import Credit, build, publish
from udcsit_builder.publishing import hub as hub_publishing
from udcsit_datasets import DatasetNotFoundError, UdcsitError, load_dataset
from udcsit_datasets.io import downloads
from udcsit_datasets.io import hub as hub_calls
from udcsit_datasets.io.revisions import locate_revision
from udcsit_loaders import patch_loader

LAB_CREDIT = Credit(name="Lab captures", authors="A lab", license="cc-by-4.0", rehostable=True)
EXISTING_REPO_ID = "lab/existing"
NEW_REPO_ID = "lab/new"


def build_single_pair(directory, seed):
    pairs = make_source(directory / "source", {"1": make_pair(seed)})
    return SimpleNamespace(directory=build(directory / "source", directory / "dataset").output, pairs=pairs)


@pytest.fixture(params=["xet", "lfs"])
def transfer_protocol(request, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", request.param == "lfs")
    return request.param


@pytest.fixture
def uncached_dataset(tmp_path, request):
    """A dataset whose pixels are unique to the test, so that its shards are in no cache."""
    return build_single_pair(tmp_path, seed=zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="module")
def single_pair_dataset(tmp_path_factory):
    return build_single_pair(tmp_path_factory.mktemp("single_pair"), seed=1)


@pytest.fixture(scope="module")
def hub_snapshot(small_dataset, revised_dataset):
    """A stopped Hub with `small_dataset` as v1 and `revised_dataset` as v2 of two repositories.

    EXISTING_REPO_ID had a card and other files before the first publish. NEW_REPO_ID was created by it.
    """
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            files = {"notes.txt": b"notes", "train/notes.txt": b"notes", "README.md": b"user card"}
            server.create_repo(EXISTING_REPO_ID, files=files)
            for repo_id in (EXISTING_REPO_ID, NEW_REPO_ID):
                publish(small_dataset.directory, repo_id, tag="v1")
                publish(revised_dataset.directory, repo_id, tag="v2")
        finally:
            server.shutdown()
    return server


@pytest.fixture
def published_repo_id(hub_snapshot, hub, repo_id):
    """The id of a copy of the snapshot's EXISTING_REPO_ID on the running Hub."""
    hub.repos[repo_id] = copy.deepcopy(hub_snapshot.repos[EXISTING_REPO_ID])
    hub.blobs.update(hub_snapshot.blobs)
    hub.xet.xet_hash_by_sha256.update(hub_snapshot.xet.xet_hash_by_sha256)
    return repo_id


# Repository contents


def test_publish_creates_private_repo_by_default(hub_snapshot):
    assert hub_snapshot.repos[NEW_REPO_ID].private


def test_publish_uploads_every_file_and_preserves_existing_files(hub_snapshot, revised_dataset):
    files = hub_snapshot.repos[EXISTING_REPO_ID].get_files("v2")
    dataset_paths = read_directory(revised_dataset.directory).keys()
    assert dataset_paths <= files.keys()
    other_contents = [content for path, content in files.items() if path not in dataset_paths]
    assert sorted(other_contents) == [b"*.arrow filter=lfs", b"notes", b"notes", b"user card"]


def test_published_files_do_not_contain_token(hub_snapshot):
    files = hub_snapshot.repos[EXISTING_REPO_ID].get_files("v2")
    assert os.environ["HF_TOKEN"].encode() not in b"".join(files.values())


def test_card_has_license_changes_and_load_example(hub_snapshot):
    files = hub_snapshot.repos[EXISTING_REPO_ID].get_files("v2")
    card = huggingface_hub.DatasetCard(files["README.md"].decode())
    assert card.data.license == "unknown"
    assert "Relabelled (1): 1" in card.text
    assert f'"{EXISTING_REPO_ID}", revision="v2"' in card.text


def test_publish_backs_up_edited_card(small_dataset, revised_dataset, hub, repo_id):
    publish(small_dataset.directory, repo_id, tag="v1")
    repo = hub.repos[repo_id]
    repo.add_commit(repo.get_files("main") | {"README.md": b"edited"})
    (remark,) = publish(revised_dataset.directory, repo_id, tag="v2").remarks
    backups = {path: content for path, content in repo.get_files("v2").items() if path.endswith(".orig")}
    assert backups == {remark.split()[-1]: b"edited"}


def test_dry_run_reports_size_and_quota(small_dataset, hub, repo_id, run_udcsit):
    total_shard_bytes = sum(path.stat().st_size for path in small_dataset.directory.glob("*/*.arrow"))
    _, output = run_udcsit("publish", small_dataset.directory, repo_id, "--tag", "v1", "--dry-run")
    assert f"hold {total_shard_bytes / 1e6:.1f} MB, which is 0% of a free account's 100 GB" in output
    assert not hub.repos


def test_publish_rejects_ambiguous_relative_path(small_dataset, hub, run_udcsit, tmp_path):
    (tmp_path / "storage/udcsit").mkdir(parents=True)
    message, _ = run_udcsit("publish", small_dataset.directory, "storage/udcsit", "--tag", "v1")
    assert "Write ./storage/udcsit" in message
    assert not hub.request_log


def test_commands_reject_url_as_repo_id(small_dataset, hub, run_udcsit):
    url = "https://huggingface.co/datasets/lab/udcsit"
    for command in (
        ["publish", small_dataset.directory, url, "--tag", "v1"],
        ["info", url],
        ["build", url],
        ["simulate", url],
    ):
        assert "that is a URL; write the repo as lab/udcsit" in run_udcsit(*command)[0]
    assert not hub.request_log


# Loading


@pytest.fixture
def upstream_timeout(monkeypatch):
    """The default ETag timeout, regardless of the environment, because upstream calls use this value unmodified."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)


def test_upstream_load_dataset_reads_published_revision(small_dataset, published_repo_id, upstream_timeout):
    assert_contains_pairs(datasets.load_dataset(published_repo_id, revision="v1"), small_dataset.pairs)


def test_published_revision_streams(small_dataset, published_repo_id, upstream_timeout):
    for open_dataset in (datasets.load_dataset, load_dataset):
        stream = open_dataset(published_repo_id, revision="v1", split="train", streaming=True)
        np.testing.assert_array_equal(next(iter(stream))["gt"], small_dataset.pairs["1"][0])
    assert len(next(iter(patch_loader(stream, size=32)))["id"]) == 16


def test_only_requested_split_is_downloaded_and_cached_for_offline_use(small_dataset, revised_dataset, hub, repo_id):
    publish(small_dataset.directory, repo_id, tag="v1")
    publish(revised_dataset.directory, repo_id, tag="v2")
    hub.request_log.clear()
    load_dataset(repo_id, revision="v1", split="test")
    assert {request.split("/")[-2] for request in hub.request_log if request.endswith(".arrow")} == {"test"}

    script = f"""
from udcsit_datasets import *
print(len(load_dataset({repo_id!r}, revision="v1", split="test")))
for options in ({{"revision": "v2", "split": "test"}}, {{"revision": "v1"}}):
    try:
        load_dataset({repo_id!r}, **options)
    except DatasetNotFoundError as error:
        print("not in the cache" in str(error))
"""
    hub.request_log.clear()
    assert run_python("-c", script, env=os.environ | {"HF_HUB_OFFLINE": "1"}).split() == ["2", "True", "True"]
    assert not hub.request_log


def test_publishing_offline_names_the_variable(small_dataset, hub, repo_id, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UdcsitError, match="cannot publish to the Hub while HF_HUB_OFFLINE is set"):
        publish(small_dataset.directory, repo_id, tag="v1")
    assert repo_id not in hub.repos


def test_download_is_verified_once(uncached_dataset, hub, repo_id, monkeypatch):
    publish(uncached_dataset.directory, repo_id, tag="v1")
    files = hub.repos[repo_id].get_files("v1")
    shard_path = next(path for path in files if path.startswith("train/pairs"))
    intact_content = files[shard_path]
    files[shard_path] = intact_content[:-99] + b"xx" + intact_content[-97:]
    with pytest.raises(UdcsitError, match=f"corrupt shard.*{shard_path}"):
        load_dataset(repo_id, revision="v1")

    files[shard_path] = intact_content
    assert_contains_pairs(load_dataset(repo_id, revision="v1"), uncached_dataset.pairs)
    monkeypatch.setattr(downloads, "compute_sha256", None)  # Hashing again would raise TypeError.
    assert_contains_pairs(load_dataset(repo_id, revision="v1"), uncached_dataset.pairs)


def test_revision_is_copied_from_hub_to_disk_and_back(small_dataset, published_repo_id, run_udcsit):
    assert run_udcsit("publish", f"{published_repo_id}@v1", "./node", "--tag", "v1")[0] == 0
    publish("node@v1", f"{published_repo_id}-copy", tag="v1")
    for location in ("node", f"{published_repo_id}-copy"):
        assert_contains_pairs(load_dataset(location, revision="v1"), small_dataset.pairs)


# Licences


@pytest.fixture(scope="module")
def non_rehostable_datasets(small_dataset, tmp_path_factory):
    """Pairs of a dataset directory and the error message for publishing it publicly."""
    directory = tmp_path_factory.mktemp("feng_s")
    make_feng_s(directory / "download", 1, 1)
    return [
        (build(directory / "download", directory / "dataset").output, "no right to re-host Feng-S"),
        (small_dataset.directory, "licence of some pairs is unknown"),
    ]


def test_public_publish_rejects_non_rehostable_dataset(non_rehostable_datasets, hub, repo_id):
    for directory, message in non_rehostable_datasets:
        with pytest.raises(UdcsitError, match=message):
            publish(directory, repo_id, tag="v1", public=True)
    assert not hub.repos


def test_public_repo_accepts_only_rehostable_datasets(small_dataset, non_rehostable_datasets, hub, repo_id, tmp_path):
    rehostable_directory = build(small_dataset.directory, tmp_path / "rehostable", credit=LAB_CREDIT).output
    publish(rehostable_directory, repo_id, tag="v1", public=True)
    assert not hub.repos[repo_id].private
    for directory, message in non_rehostable_datasets:
        with pytest.raises(UdcsitError, match=message):
            publish(directory, repo_id, tag="v2")


@pytest.fixture(scope="module")
def custom_license_directory(single_pair_dataset, tmp_path_factory):
    credit = LAB_CREDIT.model_copy(update={"license": "Research use only!"})
    return build(single_pair_dataset.directory, tmp_path_factory.mktemp("license") / "dataset", credit=credit).output


def test_card_is_validated_before_any_other_request(custom_license_directory, hub, repo_id):
    hub.allowed_licenses = ("mit",)
    with pytest.raises(UdcsitError, match='rejects the card: "license" must be'):
        publish(custom_license_directory, repo_id, tag="v1")
    assert hub.request_log == ["POST /api/validate-yaml"]


def test_custom_license_is_written_to_license_file(custom_license_directory, hub, repo_id):
    hub.allowed_licenses = ("other",)
    publish(custom_license_directory, repo_id, tag="v1")
    assert b"A lab: Research use only!" in hub.repos[repo_id].get_files("v1")["LICENSE"]


# Transient errors


@pytest.mark.parametrize(
    "errors",
    [
        [("PUT|v1/shards", "disconnect")] * 9,
        [("preupload", 429), ("batch|xet-write", 429), ("commit", 429), ("/tag/", 429), ("GET", 429)],
        [("create", 500), ("PUT|v1/shards", 503), ("refs", 502), ("commit", 504)],
        [("commit", "drop_response")],
        [("/tag/", "drop_response")],
    ],
)
def test_transient_errors_result_in_exactly_one_commit(uncached_dataset, hub, repo_id, errors, transfer_protocol):
    hub.injected_errors = list(errors)
    assert publish(uncached_dataset.directory, repo_id, tag="v1").status == "published"
    assert not hub.injected_errors
    assert len(hub.repos[repo_id].commits) == 2  # This includes the repository's initial commit.
    assert_contains_pairs(load_dataset(repo_id, revision="v1"), uncached_dataset.pairs)
    assert any("/v1/reconstructions/" in request for request in hub.request_log) == (transfer_protocol == "xet")


def test_failed_publish_resumes_without_uploading_again(small_dataset, hub, repo_id, transfer_protocol):
    hub.injected_errors = [("commit", 500)] * 99
    with pytest.raises(UdcsitError, match=r"answered 500 \(Injected error\)\. Run the same command"):
        publish(small_dataset.directory, repo_id, tag="v1")
    assert not hub.repos[repo_id].tags
    assert len(hub.repos[repo_id].commits) == 1

    hub.injected_errors.clear()
    hub.request_log.clear()
    publish(small_dataset.directory, repo_id, tag="v1")
    assert not [request for request in hub.request_log if request.startswith(("PUT", "POST /v1/xorbs"))]


@pytest.mark.parametrize("status", [429, 503])
def test_outage_is_not_treated_as_missing_file(small_dataset, revised_dataset, hub, repo_id, status):
    publish(small_dataset.directory, repo_id, tag="v1")
    hub.injected_errors = [("manifest.json", status)] * 7
    assert publish(small_dataset.directory, repo_id, tag="v1").status == "unchanged"
    assert not hub.injected_errors

    load_dataset(repo_id, "annotations")  # This caches v1 as the latest revision.
    hub.injected_errors = [("resolve", status)] * 7
    assert "Relabelled (1): 1" in publish(revised_dataset.directory, repo_id, tag="v2").changes
    assert hub.repos[repo_id].get_files("v2").keys() == {*read_directory(revised_dataset.directory), ".gitattributes"}

    hub.injected_errors = [("manifest.json", status)] * 7
    assert locate_revision(repo_id).manifest == locate_revision(revised_dataset.directory).manifest

    hub.injected_errors = [("", status)] * 999
    with pytest.raises(UdcsitError, match=f"answered {status}") as error:
        load_dataset(repo_id, revision="v3")
    assert not isinstance(error.value, DatasetNotFoundError)


@pytest.mark.parametrize("endpoint", ["v1/xorbs", "xet-write-token", "reconstructions", "v1/signed"])
def test_xet_request_is_retried_and_error_omits_urls(uncached_dataset, hub, repo_id, endpoint):
    def publish_and_load():
        publish(uncached_dataset.directory, repo_id, tag="v1")
        assert_contains_pairs(load_dataset(repo_id, revision="v1"), uncached_dataset.pairs)

    error_count = 9999
    hub.injected_errors = [(endpoint, 503)] * error_count
    with pytest.raises(UdcsitError, match=r"answered 503.*Run the same command") as error:
        publish_and_load()
    assert "http://" not in str(error.value)
    assert error_count - len(hub.injected_errors) >= hub_calls.MAX_ATTEMPTS

    hub.injected_errors = [(endpoint, 503), (endpoint, "disconnect")] * 3
    publish_and_load()


@pytest.mark.parametrize("endpoint", ["validate-yaml", "create", "refs", "preupload", "commit", "/tag/", "manifest"])
def test_stalled_request_times_out(uncached_dataset, hub, repo_id, endpoint, monkeypatch):
    monkeypatch.setattr(hub_calls, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    hub.injected_errors = [(endpoint, "stall")]
    start_time = time.monotonic()
    publish(uncached_dataset.directory, repo_id, tag="v1")
    assert len(load_dataset(repo_id, split="train")) == 1
    assert not hub.injected_errors
    assert time.monotonic() - start_time < 50  # The mock Hub stalls for 60 s.


# Permanent errors


def test_invalid_token_is_reported_without_its_value(small_dataset, hub, repo_id):
    hub.token = "another"
    with pytest.raises(UdcsitError, match="hf auth login") as error:
        publish(small_dataset.directory, repo_id, tag="v1")
    assert os.environ["HF_TOKEN"] not in str(error.value)
    assert len(hub.request_log) <= 2


def test_full_storage_is_reported(single_pair_dataset, hub, repo_id, transfer_protocol):
    hub.is_storage_full = True
    with pytest.raises(UdcsitError, match=r"storage is full.*please upgrade your plan"):
        publish(single_pair_dataset.directory, repo_id, tag="v1")


def test_bad_request_is_reported_without_retry(single_pair_dataset, hub, repo_id, transfer_protocol):
    hub.injected_errors = [("commit", 400)] * 2
    with pytest.raises(UdcsitError, match=r"answered 400 \(Injected error\)$"):
        publish(single_pair_dataset.directory, repo_id, tag="v1")
    assert len(hub.injected_errors) == 1
    hub.injected_errors.clear()
    publish(single_pair_dataset.directory, repo_id, tag="v1")


def test_gated_repo_is_reported(hub, published_repo_id, transfer_protocol):
    hub.repos[published_repo_id].gated = True
    with pytest.raises(UdcsitError, match=r"it is gated.*is restricted"):
        load_dataset(published_repo_id, revision="v1")


# Atomicity of a tag


def test_tag_created_by_concurrent_publish_is_preserved(small_dataset, revised_dataset, hub, repo_id):
    hub.injected_errors = [("commit", lambda: publish(revised_dataset.directory, repo_id, tag="v1"))]
    with pytest.raises(UdcsitError, match="tags never move"):
        publish(small_dataset.directory, repo_id, tag="v1")
    assert_contains_pairs(load_dataset(repo_id), revised_dataset.pairs)


@pytest.mark.parametrize("commits_before_error", range(4))
def test_large_revision_is_split_into_consistent_commits(
    small_dataset, uncached_dataset, hub, repo_id, commits_before_error, monkeypatch
):
    monkeypatch.setattr(hub_publishing, "MAX_FILES_PER_COMMIT", 8)
    hub.create_repo(repo_id)
    repo = hub.repos[repo_id]
    for tag, dataset in (("v1", small_dataset), ("v2", uncached_dataset)):
        hub.injected_errors = [("commit", None)] * commits_before_error + [("commit|/tag/", 400)]
        with suppress(UdcsitError):
            publish(dataset.directory, repo_id, tag=tag)
        hub.injected_errors.clear()
        publish(dataset.directory, repo_id, tag=tag)
        assert repo.get_files(tag).keys() == {*read_directory(dataset.directory), ".gitattributes"}

    for parent_files, files in itertools.pairwise(repo.commits.values()):
        changed_paths = {path for path, _ in parent_files.items() ^ files.items()}
        assert len(changed_paths) <= 8
        manifest_shards = set(re.findall(r"\w+/\S+\.arrow", files.get("manifest.json", b"").decode()))
        assert manifest_shards <= files.keys()
        assert "README.md" in files


@pytest.mark.parametrize("pattern", [b"*.arrow", b"preview/", b"/manifest.json"])
def test_gitignore_that_matches_file_is_rejected_before_any_commit(single_pair_dataset, hub, repo_id, pattern):
    hub.create_repo(repo_id, files={".gitignore": pattern})
    with pytest.raises(UdcsitError, match="gitignore excludes"):
        publish(single_pair_dataset.directory, repo_id, tag="v1")
    assert not hub.repos[repo_id].tags
    assert len(hub.repos[repo_id].commits) == 1


def test_gitignore_that_matches_no_file_is_accepted(uncached_dataset, hub, repo_id):
    hub.create_repo(repo_id, files={".gitignore": b"*.log\n*.arrow\n!*.arrow"})
    publish(uncached_dataset.directory, repo_id, tag="v1")
    assert_contains_pairs(load_dataset(repo_id, revision="v1"), uncached_dataset.pairs)


def test_commit_with_missing_shards_is_not_tagged(single_pair_dataset, hub, repo_id, monkeypatch):
    monkeypatch.setattr(hub_publishing._Publisher, "_validate_not_ignored", lambda self, paths: None)
    hub.create_repo(repo_id, files={".gitignore": b"*.arrow"})
    with pytest.raises(UdcsitError, match=r"lacks train/pairs-.*v1 was not tagged"):
        publish(single_pair_dataset.directory, repo_id, tag="v1")
    assert not hub.repos[repo_id].tags


def test_commit_with_outdated_manifest_is_not_tagged(single_pair_dataset, small_dataset, hub, repo_id, monkeypatch):
    monkeypatch.setattr(hub_publishing._Publisher, "_validate_not_ignored", lambda self, paths: None)
    outdated_manifest = (small_dataset.directory / "manifest.json").read_bytes()
    hub.create_repo(repo_id, files={".gitignore": b"manifest.json", "manifest.json": outdated_manifest})
    with pytest.raises(UdcsitError, match=r"lacks manifest\.json, so v1 was not tagged"):
        publish(single_pair_dataset.directory, repo_id, tag="v1")


@pytest.fixture
def incomplete_tag(uncached_dataset, hub, repo_id):
    """The tag v1, on a commit that has every file of `uncached_dataset` except its shards."""
    files = read_directory(uncached_dataset.directory)
    hub.create_repo(repo_id, files={path: content for path, content in files.items() if not path.endswith(".arrow")})
    hub.repos[repo_id].tags["v1"] = hub.repos[repo_id].head


@pytest.mark.parametrize("dry_run", [False, True])
def test_tag_with_missing_shards_is_not_reported_as_unchanged(uncached_dataset, incomplete_tag, repo_id, dry_run):
    with pytest.raises(UdcsitError, match="the tag v1 lacks 3 of its shards"):
        publish(uncached_dataset.directory, repo_id, tag="v1", dry_run=dry_run)


def test_new_tag_is_complete_after_tag_with_missing_shards(uncached_dataset, incomplete_tag, repo_id):
    publish(uncached_dataset.directory, repo_id, tag="v2")
    assert_contains_pairs(load_dataset(repo_id, revision="v2"), uncached_dataset.pairs)
