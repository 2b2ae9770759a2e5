"""Publication to the Hugging Face Hub: upload the shards, commit on a known parent, and tag the last commit.

A large revision needs several commits. The first ones only add shards that no file lists yet, one replaces all the
metadata files, and the last ones delete outdated shards. So even `main` always has one complete revision, or none.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetCard,
    HfApi,
    RepoFile,
    errors,
    get_session,
    is_offline_mode,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from rich.filesize import decimal

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.manifest import CARD_FILENAME, MANIFEST_FILENAME, Shard
from udcsit_datasets.io import hub
from udcsit_datasets.io.markup import collapse_whitespace
from udcsit_datasets.io.revisions import Revision, locate_hub_revision

from ..storage.card import LICENSE_FILENAME
from ..storage.transaction import is_managed_file
from .release import Publication, Release

MAX_FILES_PER_COMMIT = 99
"""The limit that the Hub recommends."""
_UPLOAD_BATCH_SIZE = 50
_PREUPLOAD_BATCH_SIZE = 256
_FREE_QUOTA_BYTES = 100 * 10**9

type CommitOperation = CommitOperationAdd | CommitOperationDelete
type FileTree = dict[str, RepoFile]
"""The files of a commit, by path."""


def publish_to_hub(release: Release, repo: str, public: bool) -> Publication:
    """Publish `release` in the dataset repo `repo`, retrying after transient errors.

    Every attempt starts from the repo's current state, so a request whose response was lost is not repeated.
    """
    if is_offline_mode():
        raise UdcsitError(f"{repo}: cannot publish to the Hub while HF_HUB_OFFLINE is set; unset it")
    publisher = _Publisher(release, repo, public, HfApi())
    return hub.call_with_retries(repo, publisher.attempt_publication)


@dataclass
class _Publisher:
    """The publication of one release to one repo.

    Attributes:
        first_result: The result computed by the first attempt that started to upload. A retry reports it, since the
            repo may already contain part of the release.
    """

    release: Release
    repo: str
    public: bool
    api: HfApi
    first_result: Publication | None = None

    def attempt_publication(self) -> Publication:
        """Validate the release against the repo and, unless this is a dry run, upload, commit and tag it."""
        release = self.release
        self._validate_card()
        try:
            repo_info = self._fetch_repo_info()
        except errors.GatedRepoError:
            raise
        except errors.RepositoryNotFoundError:
            if release.dry_run:
                return _add_quota_remark(release.describe_transfer(release.shards, None), used_bytes=0)
            self.api.create_repo(self.repo, repo_type="dataset", private=not self.public, exist_ok=True)
            repo_info = self._fetch_repo_info()
        self._validate_visibility(repo_info.private)

        refs = self.api.list_repo_refs(self.repo, repo_type="dataset")
        if any(branch.name == release.tag for branch in refs.branches):
            raise UdcsitError(f"{self.repo}: --tag {release.tag} is the name of a branch; choose another --tag")
        tags = [tag.name for tag in refs.tags]
        if release.tag in tags:
            self._verify_existing_tag()
            return self.first_result or release.describe_unchanged()
        return self._publish_new_tag(repo_info.sha, repo_info.used_storage or 0, tags)

    def _publish_new_tag(self, head_commit: str, used_bytes: int, tags: list[str]) -> Publication:
        """Commit the release on `head_commit` and tag it. `tags` are the repo's existing tags."""
        release = self.release
        head_tree = self._list_tree(head_commit)
        previous_revision = self._locate_dataset(head_commit, head_tree)
        if previous_revision and _find_missing_shards(previous_revision.manifest.iterate_shards(), head_tree):
            previous_revision = None  # An incomplete revision cannot be compared.
        missing_shards = _find_missing_shards(release.shards, head_tree)
        metadata_paths = list(release.render_metadata_files([], self.repo))
        self._validate_not_ignored([*(shard.path for shard in missing_shards), *metadata_paths])
        publication = release.describe_transfer(missing_shards, previous_revision)
        if release.dry_run:
            return _add_quota_remark(publication, used_bytes)
        if self.first_result is None:
            self.first_result = publication

        metadata_texts = release.render_metadata_files(publication.changes, self.repo)
        files = {path: text.encode() for path, text in metadata_texts.items()}
        current_paths = files.keys() | {shard.path for shard in release.shards}
        outdated_paths = {path for path in head_tree if is_managed_file(path) and path not in current_paths}
        is_same_revision = previous_revision and previous_revision.manifest.revision == publication.revision
        if is_same_revision and files.keys() <= head_tree.keys():
            files = {}
        else:
            backups = self._download_backups(files, head_commit, head_tree, tags)
            remarks = [f"A file that no tag contains would be overwritten, and is kept as {path}" for path in backups]
            self.first_result = replace(self.first_result, remarks=remarks)
            files = backups | files

        uploads = self._upload_shards(missing_shards)
        commits = _plan_commits(uploads, files, outdated_paths, is_first_revision=not previous_revision)
        final_commit = self._create_commits(commits, head_commit)
        self._verify_commit(final_commit, metadata_paths)
        self.api.create_tag(self.repo, repo_type="dataset", tag=release.tag, revision=final_commit)
        return self.first_result

    def _fetch_repo_info(self, revision: str | None = None) -> Any:
        return self.api.dataset_info(self.repo, revision=revision)

    def _list_tree(self, revision: str) -> FileTree:
        """List every file of a revision. The `siblings` of `dataset_info` may be truncated."""
        entries = self.api.list_repo_tree(self.repo, repo_type="dataset", revision=revision, recursive=True)
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def _locate_dataset(self, commit_id: str, tree: FileTree) -> Revision | None:
        """Return None if `tree` has no manifest. A failed download does not show that there is none."""
        return (
            locate_hub_revision(self.repo, commit_id, retry_on_connection_error=True)
            if MANIFEST_FILENAME in tree
            else None
        )

    def _validate_card(self) -> None:
        """Raise UdcsitError if the Hub rejects the card's metadata."""
        card = DatasetCard(self.release.render_metadata_files([], self.repo)[CARD_FILENAME])
        try:
            card.validate()
        except ValueError as error:
            reason = collapse_whitespace(str(error))
            raise UdcsitError(f"{self.repo}: the Hub rejects the card: {reason}. Nothing was uploaded") from None

    def _validate_visibility(self, is_private: bool) -> None:
        """Raise UdcsitError if a public repo may not host the release, or `public` conflicts with a private repo."""
        if not is_private:
            self.release.validate_public_hosting(self.repo)
        elif self.public:
            raise UdcsitError(
                f"{self.repo}: the repo exists and is private; make it public in its settings, or omit --public"
            )

    def _validate_not_ignored(self, paths: list[str]) -> None:
        """Raise UdcsitError if the repo's .gitignore matches any of `paths`, which a commit would silently omit."""
        url = f"{self.api.endpoint}/api/datasets/{self.repo}/preupload/main"
        ignored_paths = []
        for batch in batched(paths, _PREUPLOAD_BATCH_SIZE, strict=False):
            empty_files = [{"path": path, "sample": "", "size": 0} for path in batch]
            response = get_session().post(url, json={"files": empty_files}, headers=build_hf_headers())
            hf_raise_for_status(response)
            ignored_paths += [file["path"] for file in response.json()["files"] if file.get("shouldIgnore")]
        if ignored_paths:
            raise UdcsitError(
                f"{self.repo}: its .gitignore excludes {format_truncated_list(ignored_paths, 3)}, "
                "so the revision would be incomplete. "
                "Remove the patterns that match them, and run the same command again"
            )

    def _verify_existing_tag(self) -> None:
        """Raise UdcsitError unless the existing tag has the release's revision and all its shards."""
        release = self.release
        commit_id = self._fetch_repo_info(release.tag).sha
        tree = self._list_tree(commit_id)
        release.validate_existing_tag(self._locate_dataset(commit_id, tree), self.repo)
        missing_paths = [shard.path for shard in _find_missing_shards(release.shards, tree)]
        if missing_paths:
            raise UdcsitError(
                f"{self.repo}: the tag {release.tag} lacks {len(missing_paths):,} of its shards "
                f"({format_truncated_list(missing_paths, 3)}), and tags never move. "
                "Remove any pattern that matches them from the repo's .gitignore, and choose a new --tag"
            )

    def _verify_commit(self, commit_id: str, metadata_paths: list[str]) -> None:
        """Raise UdcsitError unless the commit has the release's manifest, all its shards and all `metadata_paths`."""
        tree = self._list_tree(commit_id)
        missing_paths = [shard.path for shard in _find_missing_shards(self.release.shards, tree)]
        missing_paths += [path for path in metadata_paths if path not in tree]
        manifest_content = self.release.revision.manifest.to_json().encode()
        if MANIFEST_FILENAME in tree and not _has_content(tree[MANIFEST_FILENAME], manifest_content):
            missing_paths.append(MANIFEST_FILENAME)
        if missing_paths:
            raise UdcsitError(
                f"{self.repo}: commit {commit_id[:8]} lacks {format_truncated_list(missing_paths, 3)}, "
                f"so {self.release.tag} was not "
                "tagged. Check the repo's .gitignore, and run the same command again"
            )

    def _download_backups(
        self, new_files: dict[str, bytes], commit_id: str, tree: FileTree, tags: list[str]
    ) -> dict[str, bytes]:
        """Download each file that `new_files` would overwrite and that no tag contains, such as an edited card.

        Returns:
            The content of each such file, by the path of its backup.
        """
        blob_ids = {path: file.blob_id for path, file in tree.items()}
        untagged_paths = blob_ids.keys() & new_files.keys()
        for tag in reversed(tags):
            if not untagged_paths:
                break
            tagged_tree = self._list_tree(tag)
            untagged_paths -= {path for path, file in tagged_tree.items() if file.blob_id == blob_ids.get(path)}
        backups = {}
        for path in sorted(untagged_paths):
            local_path = self.api.hf_hub_download(self.repo, path, repo_type="dataset", revision=commit_id)
            content = Path(local_path).read_bytes()
            if content != new_files[path]:
                backups[f"{path}.{blob_ids[path][:8]}.orig"] = content
        return backups

    def _upload_shards(self, shards: list[Shard]) -> list[CommitOperationAdd]:
        """Upload the content of `shards`, and return the operations that add them to a commit."""
        directory = self.release.revision.fetch_shards(shards)
        uploads = [CommitOperationAdd(shard.path, directory / shard.path) for shard in shards]
        try:
            for batch in batched(uploads, _UPLOAD_BATCH_SIZE, strict=False):
                self.api.preupload_lfs_files(self.repo, list(batch), repo_type="dataset")
        except (ConnectionError, RuntimeError) as error:
            if hub.is_xet_error(error):
                # Xet discards the server's error message, so repeat its token request to obtain that message.
                url = f"{self.api.endpoint}/api/datasets/{self.repo}/xet-write-token/main"
                hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
            raise
        for shard, upload in zip(shards, uploads, strict=True):
            if upload.upload_info.sha256.hex() != shard.sha256:
                raise UdcsitError(
                    f"{directory / shard.path}: the file changed during the upload; run the same command again"
                )
        return uploads

    def _create_commits(self, commits: list[list[CommitOperation]], parent_commit: str) -> str:
        """Create a chain of commits on `parent_commit`, and return the id of the last."""
        message = f"Publish {self.release.tag}"
        for operations in commits:
            commit_info = self.api.create_commit(
                self.repo, operations, commit_message=message, repo_type="dataset", parent_commit=parent_commit
            )
            parent_commit = commit_info.oid
        return parent_commit


def _find_missing_shards(shards: Iterable[Shard], tree: FileTree) -> list[Shard]:
    """Return the shards that `tree` lacks, or has with another size or SHA-256."""

    def is_present(shard: Shard) -> bool:
        file = tree.get(shard.path)
        if file is None or file.size != shard.size:
            return False
        return file.lfs is None or file.lfs.sha256 == shard.sha256

    return [shard for shard in shards if not is_present(shard)]


def _has_content(file: RepoFile, content: bytes) -> bool:
    """Compare by the hash that the tree lists: SHA-256 for a large file, and the Git blob id for any other."""
    if file.lfs:
        return file.lfs.sha256 == hashlib.sha256(content).hexdigest()
    blob = b"blob %d\0%s" % (len(content), content)
    return file.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def _plan_commits(
    uploads: list[CommitOperationAdd],
    metadata_files: dict[str, bytes],
    outdated_paths: Collection[str],
    is_first_revision: bool,
) -> list[list[CommitOperation]]:
    """Group the operations into commits of at most `MAX_FILES_PER_COMMIT`: shards, then metadata, then deletions."""
    additions: list[CommitOperation] = list(uploads)
    replacements: list[CommitOperation] = [CommitOperationAdd(path, data) for path, data in metadata_files.items()]
    deletions: list[CommitOperation] = [CommitOperationDelete(path) for path in sorted(outdated_paths)]
    operations = additions + replacements + deletions
    if len(operations) <= MAX_FILES_PER_COMMIT:
        return [operations] if operations else []
    if is_first_revision:
        # Without a card that lists every shard, the upstream loader would load the first shards as the full dataset.
        card_operations = [
            operation
            for operation in replacements
            if operation.path_in_repo.startswith((CARD_FILENAME, LICENSE_FILENAME))
        ]
        additions = card_operations + additions
        replacements = [operation for operation in replacements if operation not in card_operations]
    return [
        list(batch)
        for phase in (additions, replacements, deletions)
        for batch in batched(phase, MAX_FILES_PER_COMMIT, strict=False)
    ]


def _add_quota_remark(publication: Publication, used_bytes: int) -> Publication:
    """Add a remark that compares the repo's size after the publication with a free account's quota."""
    total_bytes = used_bytes + publication.bytes_sent
    quota = decimal(_FREE_QUOTA_BYTES, precision=0)
    comparison = "more than" if total_bytes > _FREE_QUOTA_BYTES else f"{total_bytes / _FREE_QUOTA_BYTES:.0%} of"
    remark = (
        f"The repo would hold {decimal(total_bytes)}, "
        f"which is {comparison} a free account's {quota} of private storage."
    )
    return replace(publication, remarks=[remark])
