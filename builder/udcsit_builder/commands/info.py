"""`udcsit info`: a description of a dataset that needs none of its pixels."""

from dataclasses import asdict
from typing import Any

from udcsit_datasets.io.revisions import Revision

from ..storage.annotations import compute_scene_overlap, count_labels, fetch_annotation_shards


def describe_dataset(revision: Revision) -> dict[str, Any]:
    """Describe a dataset, in the form that `udcsit info --json` prints.

    The result has the dataset's size, licence and frame formats, its excluded pairs as `left_out`, the overlap of its
    splits as `scenes`, and the paper's Table B.3 as `counts`.
    """
    manifest = revision.manifest
    directory = fetch_annotation_shards(revision)
    overlap = compute_scene_overlap(directory, manifest)
    return {
        "revision": manifest.revision,
        "license": manifest.license,
        "simulated": manifest.simulated,
        "compact": manifest.compact,
        "maps_version": manifest.maps_version,
        "subsets": [str(subset) for subset in manifest.subsets],
        "bytes": sum(shard.size for shard in manifest.iterate_shards()),
        "splits": {
            name: split.model_dump(include={"shape", "dtype", "has_gt"}) for name, split in manifest.splits.items()
        },
        "left_out": [excluded_pair.model_dump() for excluded_pair in manifest.left_out],
        "scenes": asdict(overlap) if overlap else None,
        "counts": count_labels(directory, manifest),
    }
