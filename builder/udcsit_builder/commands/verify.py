"""`udcsit verify`: the integrity check of a dataset's files, with instructions for repairing corruption."""

from dataclasses import dataclass

from udcsit_datasets.io.revisions import Revision

from ..storage.integrity import find_corrupt_metadata_files, find_corrupt_remote_shards, find_corrupt_shards
from ..storage.repair import RepairAdvice, get_repair_advice
from ..storage.workspace import Workspace


@dataclass(frozen=True)
class VerificationResult:
    """The result of `verify_dataset`.

    Attributes:
        shard_count: The number of shards that were verified.
        errors: An error message for each missing or corrupt file.
        advice: How to repair the dataset, or None if it is intact.
    """

    shard_count: int
    errors: list[str]
    advice: RepairAdvice | None


def verify_dataset(revision: Revision, progress: bool = False) -> VerificationResult:
    """Verify every shard against the manifest and, unless the revision is on the Hub, check its metadata files."""
    shards = list(revision.manifest.iterate_shards())
    if revision.store:
        corrupt_shards = find_corrupt_remote_shards(revision.store, shards, progress)
    else:
        corrupt_shards = find_corrupt_shards(revision.fetch_shards(shards), shards, progress)
    if corrupt_shards and not revision.is_remote:
        Workspace(revision.directory).clear_verified_shards()
    error_messages = list(corrupt_shards.values())
    if not revision.repo:
        error_messages += find_corrupt_metadata_files(revision).values()
    repair_advice = get_repair_advice(revision, corrupt_shards) if error_messages else None
    return VerificationResult(len(shards), error_messages, repair_advice)
