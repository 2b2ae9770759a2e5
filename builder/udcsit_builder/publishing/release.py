"""The request to publish a revision and its result, which all kinds of target have in common."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import UNKNOWN_LICENSE, Shard
from udcsit_datasets.io.revisions import Revision

from ..storage import transaction
from ..storage.annotations import fetch_annotation_shards
from ..storage.card import LICENSE_FILENAME, render_license_file
from ..storage.diff import compute_diff


@dataclass(frozen=True)
class Publication:
    """The result of `publish`.

    Attributes:
        status: "published"; "unchanged" if the tag already had this content; or "planned" after a dry run.
        revision: The dataset's revision id.
        shards_sent: The number of shards that the target lacked.
        bytes_sent: The total size of those shards.
        changes: The differences from the previous revision, one line each.
        remarks: Other messages for the user, one line each.
    """

    status: Literal["published", "unchanged", "planned"]
    revision: str
    shards_sent: int = 0
    bytes_sent: int = 0
    changes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Release:
    """A revision that is to be published under a tag, with the options of `publish`."""

    revision: Revision
    tag: str
    dry_run: bool
    progress: bool

    @property
    def shards(self) -> list[Shard]:
        """The shards of every split and config."""
        return list(self.revision.manifest.iterate_shards())

    def validate_public_hosting(self, target: str) -> None:
        """Raise UdcsitError unless every pair has a known licence and may be re-hosted."""
        if restriction := self.describe_hosting_restriction("repo"):
            raise UdcsitError(f"{target}: {restriction}")

    def describe_hosting_restriction(self, target_type: str) -> str | None:
        """Return why the release may not be in a public "repo" or "bucket", with the fix, or None if it may."""
        manifest = self.revision.manifest
        restricted_names = [credit.name for credit in manifest.credits if not credit.rehostable]
        if restricted_names:
            return f"no right to re-host {', '.join(restricted_names)} was granted; use a private {target_type}"
        if UNKNOWN_LICENSE in manifest.license.casefold().split("; "):
            return (
                f"the dataset would be public, and the licence of some pairs is unknown. Use a private {target_type} "
                "or, if you own the pairs, set it with `udcsit build DATASET -o DATASET --authors NAME --license TERMS`"
            )
        return None

    def validate_existing_tag(self, tagged_revision: Revision | None, target: str | Path) -> None:
        """Raise UdcsitError unless `tagged_revision`, which the tag already identifies, is this release's revision."""
        if tagged_revision is None or tagged_revision.manifest.revision != self.revision.manifest.revision:
            raise UdcsitError(
                f"{target}: the tag {self.tag} already has different content, and tags never move; choose a new --tag"
            )

    def describe_unchanged(self) -> Publication:
        """Return the result for a target that already has this release."""
        return Publication("unchanged", self.revision.manifest.revision)

    def describe_transfer(self, sent_shards: list[Shard], previous_revision: Revision | None) -> Publication:
        """Return the result of sending `sent_shards` to a target whose newest revision is `previous_revision`."""
        if previous_revision:
            changes = compute_diff(previous_revision, self.revision).format_summary() or ["No pair has changed."]
        else:
            changes = ["This is the first revision."]
        return Publication(
            status="planned" if self.dry_run else "published",
            revision=self.revision.manifest.revision,
            shards_sent=len(sent_shards),
            bytes_sent=sum(shard.size for shard in sent_shards),
            changes=changes,
        )

    def render_metadata_files(self, changes: list[str], repo: str | None) -> dict[str, str]:
        """Render every published file except the shards, by path. The card lists `changes` and names a Hub `repo`."""
        manifest = self.revision.manifest
        directory = fetch_annotation_shards(self.revision)
        license_text = render_license_file(manifest)
        license_files = {LICENSE_FILENAME: license_text} if license_text else {}
        dataset_files = transaction.render_metadata_files(directory, manifest, self.tag, repo=repo, changes=changes)
        return license_files | dataset_files
