"""Publication to a bucket, or to any other writable fsspec URL, in the layout of lab storage.

A bucket has no locks and no atomic rename, so the order of the writes to `revisions/<tag>` makes a revision atomic:

1. The shards. Their names contain their hashes, so concurrent publishers cannot overwrite each other's.
2. The reservation, by exclusive create. Only publishers of the revision that it names continue.
3. The metadata files, whose names are the same in every revision.
4. The manifest, by exclusive create. From then on, the tag exists.
5. The tag list, to which every publisher adds each tag that has a manifest.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.manifest import MANIFEST_FILENAME, Shard
from udcsit_datasets.io.progress import track_progress
from udcsit_datasets.io.remote import RemoteStore
from udcsit_datasets.io.revisions import (
    REVISIONS_DIRECTORY_NAME,
    TAG_PATTERN,
    TAGS_FILENAME,
    Revision,
    StorageOptions,
    locate_store_revision,
    read_optional_file,
    read_remote_manifest,
    read_remote_tags,
)
from udcsit_datasets.io.stores import open_store

from ..concurrency import map_on_threads
from ..storage.annotations import fetch_annotation_shards
from ..storage.integrity import (
    MAX_CONCURRENT_REMOTE_SHARDS,
    diagnose_remote_shard,
    find_corrupt_metadata_files,
    find_corrupt_remote_shards,
)
from . import bucket_files
from .bucket_files import ListedFile
from .bucket_visibility import validate_bucket_visibility
from .release import Publication, Release

RESERVATION_FILENAME = ".reserved"
_MAX_CONCURRENT_UPLOADS = 2
"""s3fs also sends each shard as up to ten concurrent parts, which it holds in memory."""
_MAX_TAG_LIST_WRITES = 10


def publish_to_bucket(release: Release, url: str, storage_options: StorageOptions) -> Publication:
    """Publish `release` at `url` or, if its tag exists, repair that tag's missing and corrupt files."""
    target = open_store(url, storage_options)
    if read_remote_tags(target) is None and read_remote_manifest(target):
        raise UdcsitError(f"{target.describe_file()}: it is a dataset itself; publish to a URL outside it")
    validate_bucket_visibility(release, url, storage_options)
    publisher = _BucketPublisher(release, target)
    tagged_revision = publisher.locate_tag(release.tag)
    publication = publisher.repair_tag(tagged_revision) if tagged_revision else publisher.create_tag()
    if not release.dry_run:
        publisher.update_tag_list(is_new_tag=tagged_revision is None)
    return publication


@dataclass(frozen=True)
class _ShardPlan:
    """The search for a shard among the target's files.

    Attributes:
        shard: The shard.
        intact_tag: A tag whose directory has an intact copy, or None if the shard must be uploaded.
        corrupt_tags: The tags whose copies were found to be corrupt.
    """

    shard: Shard
    intact_tag: str | None = None
    corrupt_tags: tuple[str, ...] = ()


class _BucketPublisher:
    """The publication of one release to one URL."""

    def __init__(self, release: Release, target: RemoteStore) -> None:
        self._release = release
        self._target = target
        self._revisions = target.join_path(REVISIONS_DIRECTORY_NAME)
        self._tag_store = self._revisions.join_path(release.tag)

    def locate_tag(self, tag: str) -> Revision | None:
        """Return the revision of `tag`, or None if it has no manifest."""
        return locate_store_revision(self._revisions.join_path(tag))

    def create_tag(self) -> Publication:
        """Write the revision, reusing the intact shards that the target has. A dry run only reads."""
        release = self._release
        reservation = read_optional_file(self._tag_store, RESERVATION_FILENAME)
        if reservation not in (None, self._reservation):
            raise self._create_reservation_error()
        files = bucket_files.list_files(self._revisions)
        earlier_tags = self._order_tags(read_remote_tags(self._target) or [], files)
        previous_revision, remarks = self._locate_previous_revision(earlier_tags)
        plans = self._plan_shards(files, earlier_tags)
        if not release.dry_run:
            plans = self._transfer_shards(plans)
        uploaded_shards = [plan.shard for plan in plans if plan.intact_tag is None]
        publication = release.describe_transfer(uploaded_shards, previous_revision)
        if not release.dry_run:
            self._commit_revision(publication.changes)
        return replace(publication, remarks=remarks + self._describe_plans(plans))

    def repair_tag(self, tagged_revision: Revision) -> Publication:
        """Hash every shard of the existing tag, and write its missing and corrupt files again."""
        release = self._release
        release.validate_existing_tag(tagged_revision, self._target.describe_file())
        corrupt_shards = list(find_corrupt_remote_shards(self._tag_store, release.shards, release.progress))
        corrupt_paths = list(find_corrupt_metadata_files(tagged_revision))
        if not corrupt_shards and not corrupt_paths:
            return release.describe_unchanged()
        file_count = len(corrupt_shards) + len(corrupt_paths)
        if release.dry_run:
            remark = f"Would repair {file_count:,} corrupt files of {release.tag}"
            return replace(release.describe_transfer(corrupt_shards, None), changes=[], remarks=[remark])
        self._transfer_shards([_ShardPlan(shard) for shard in corrupt_shards])
        metadata_files = release.render_metadata_files([], None)
        for path in corrupt_paths:
            bucket_files.write_file(self._tag_store, path, metadata_files[path].encode())
        return replace(
            release.describe_unchanged(),
            shards_sent=len(corrupt_shards),
            bytes_sent=sum(shard.size for shard in corrupt_shards),
            remarks=[f"Repaired {file_count:,} corrupt files of {release.tag}"],
        )

    def update_tag_list(self, is_new_tag: bool) -> None:
        """Add every tag that has a manifest to the tag list. A new tag becomes the first, even if it was listed before.

        A write may replace that of a concurrent publisher. Each publisher therefore checks the list after its own
        write, so that the last one to write adds any tag that was lost.
        """
        for write_count in range(_MAX_TAG_LIST_WRITES):
            listed_tags = read_remote_tags(self._target) or []
            tags = self._order_tags(listed_tags, bucket_files.list_files(self._revisions))
            if is_new_tag and write_count == 0:
                tags = list(dict.fromkeys([self._release.tag, *tags]))
            if tags == listed_tags:
                return
            bucket_files.write_file(self._revisions, TAGS_FILENAME, "".join(f"{tag}\n" for tag in tags).encode())
        raise UdcsitError(
            f"{self._revisions.describe_file(TAGS_FILENAME)}: {self._release.tag} is published, but the tag list is "
            f"incomplete after {_MAX_TAG_LIST_WRITES} writes. Check its permissions, and run the same command again"
        )

    @property
    def _reservation(self) -> bytes:
        return f"{self._release.revision.manifest.revision}\n".encode()

    def _order_tags(self, listed_tags: list[str], paths: Iterable[str]) -> list[str]:
        """Prepend to `listed_tags` the other tags that have a manifest among `paths`, with the release's tag first."""
        directories = {path.removesuffix(f"/{MANIFEST_FILENAME}") for path in paths if "/" in path}
        unlisted_tags = set(filter(TAG_PATTERN.fullmatch, directories)).difference(listed_tags)
        return sorted(unlisted_tags, key=lambda tag: (tag == self._release.tag, tag), reverse=True) + listed_tags

    def _locate_previous_revision(self, tags: list[str]) -> tuple[Revision | None, list[str]]:
        """Return the newest revision whose annotations can be read, and a remark for each newer one."""
        remarks: list[str] = []
        for tag in tags:
            try:
                if revision := self.locate_tag(tag):
                    fetch_annotation_shards(revision)
                    return revision, remarks
            except UdcsitError as error:
                remarks.append(f"The changes are not relative to {tag}, which cannot be read: {error}")
        return None, remarks

    def _plan_shards(self, files: dict[str, ListedFile], earlier_tags: list[str]) -> list[_ShardPlan]:
        """Search for each shard in the tag's own directory, and then in those of `earlier_tags`."""
        release = self._release

        def find_shard(shard: Shard) -> _ShardPlan:
            corrupt_tags: list[str] = []
            for tag in (release.tag, *earlier_tags):
                listed_file = files.get(f"{tag}/{shard.path}")
                if listed_file and self._is_copy_intact(tag, shard, listed_file):
                    return _ShardPlan(shard, tag, tuple(corrupt_tags))
                if listed_file and tag != release.tag:
                    corrupt_tags.append(tag)
            return _ShardPlan(shard, None, tuple(corrupt_tags))

        plans = []
        total_bytes = sum(shard.size for shard in release.shards)
        with track_progress("Checking the target", total_bytes, release.progress) as advance_progress:
            for plan in map_on_threads(find_shard, release.shards, MAX_CONCURRENT_REMOTE_SHARDS):
                plans.append(plan)
                advance_progress(plan.shard.size)
        return plans

    def _is_copy_intact(self, tag: str, shard: Shard, listed_file: ListedFile) -> bool:
        """Compare a listed copy with `shard`, by its ETag or else by downloading it. A name and size prove nothing."""
        if listed_file.size != shard.size:
            return False
        source = self._release.revision
        if not source.is_remote and listed_file.matches_file_etag(source.directory / shard.path):
            return True
        return diagnose_remote_shard(self._revisions.join_path(tag), shard) is None

    def _transfer_shards(self, plans: list[_ShardPlan]) -> list[_ShardPlan]:
        """Copy or upload the shards that the tag lacks. In the result, every uploaded shard has no `intact_tag`."""
        release = self._release

        def transfer_shard(plan: _ShardPlan) -> _ShardPlan:
            shard = plan.shard
            if plan.intact_tag == release.tag:
                return plan
            path = f"{release.tag}/{shard.path}"
            if plan.intact_tag and bucket_files.try_copy_file(self._revisions, f"{plan.intact_tag}/{shard.path}", path):
                return plan
            source_directory = release.revision.fetch_shards([shard])
            bucket_files.upload_file(self._revisions, source_directory / shard.path, path)
            return replace(plan, intact_tag=None)

        completed_plans = []
        with track_progress("Uploading", sum(plan.shard.size for plan in plans), release.progress) as advance_progress:
            for plan in map_on_threads(transfer_shard, plans, _MAX_CONCURRENT_UPLOADS):
                completed_plans.append(plan)
                advance_progress(plan.shard.size)
        self._verify_shard_sizes()
        return completed_plans

    def _verify_shard_sizes(self) -> None:
        """Raise UdcsitError unless the tag's directory lists every shard with its size."""
        sizes = {path: file.size for path, file in bucket_files.list_files(self._tag_store).items()}
        incomplete_paths = [shard.path for shard in self._release.shards if sizes.get(shard.path) != shard.size]
        if incomplete_paths:
            raise UdcsitError(
                f"{self._tag_store.describe_file()}: after the upload, these shards are missing or have the wrong "
                f"size: {format_truncated_list(incomplete_paths, 3)}. Run the same command again"
            )

    def _commit_revision(self, changes: list[str]) -> None:
        """Reserve the tag, and write the metadata files and then the manifest."""
        release = self._release
        metadata_files = release.render_metadata_files(changes, None)
        manifest_content = metadata_files.pop(MANIFEST_FILENAME).encode()
        if not bucket_files.create_file_exclusively(self._tag_store, RESERVATION_FILENAME, self._reservation):
            raise self._create_reservation_error()
        for path, text in metadata_files.items():
            bucket_files.write_file(self._tag_store, path, text.encode())
        if not bucket_files.create_file_exclusively(self._tag_store, MANIFEST_FILENAME, manifest_content):
            release.validate_existing_tag(self.locate_tag(release.tag), self._target.describe_file())

    def _create_reservation_error(self) -> UdcsitError:
        return UdcsitError(
            f"{self._target.describe_file()}: another publication has reserved the tag {self._release.tag} for "
            "different content, and tags never move; choose a new --tag. If that publication was interrupted before "
            f"it wrote {MANIFEST_FILENAME}, you may instead delete {self._tag_store.describe_file()}/"
        )

    def _describe_plans(self, plans: list[_ShardPlan]) -> list[str]:
        """Return the remarks about the shards that are copied on the server, and about corrupt earlier tags."""
        remarks = []
        copy_count = sum(plan.intact_tag not in (None, self._release.tag) for plan in plans)
        if copy_count:
            verb = "Would copy" if self._release.dry_run else "Copied"
            remarks.append(f"{verb} {copy_count:,} shards from earlier tags on the server")
        corrupt_tags = sorted({tag for plan in plans for tag in plan.corrupt_tags})
        if corrupt_tags:
            remarks.append(
                f"Found corrupt shards in {format_truncated_list(corrupt_tags)}; "
                "run `udcsit verify` for the repair command"
            )
        return remarks
