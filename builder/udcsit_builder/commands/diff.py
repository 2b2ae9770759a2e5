"""`udcsit diff`: the pairs that differ between two revisions."""

from pathlib import Path

from udcsit_datasets.io.revisions import open_revision

from ..storage.diff import RevisionDiff, compute_diff


def diff_revisions(old: str | Path, new: str | Path) -> RevisionDiff:
    """Compare two revisions, each a dataset's directory or URL, or `target@tag`. No pixels are read or downloaded."""
    return compute_diff(open_revision(old), open_revision(new))
