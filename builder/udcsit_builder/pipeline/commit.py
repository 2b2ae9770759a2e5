"""The commit stage: writing the manifest, switching the dataset to the new shards, and cleaning up the workspace."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import get_natural_sort_key
from udcsit_datasets.format.manifest import (
    MAPS_VERSION_KEY,
    SPLITS,
    LeftOut,
    Manifest,
    OriginRecord,
    Override,
    PairRecord,
    Split,
    StoredAnnotation,
    join_licenses,
)
from udcsit_datasets.format.scene_column import SCENE_COLUMN, find_unseen_scenes
from udcsit_datasets.io.shards import map_shard

from ..analysis import flare_maps
from ..concurrency import map_on_threads
from ..storage.previews import render_review_images
from ..storage.reader import StoredDataset, StoredShard
from ..storage.transaction import commit_revision, stage_split_metadata
from ..storage.workspace import SourceCommand, Workspace, WorkspaceIndex, pin_source
from .context import BuildContext
from .jobs import CopyRowJob, create_build_job
from .pair import Origin, PlannedPair, get_review_images_key
from .plan import Plan
from .rows import build_row, copy_row

logger = logging.getLogger("udcsit")


def commit_plan(plan: Plan, context: BuildContext) -> Manifest:
    """Make the shards of `plan`, all of which have been written, the output dataset, and return its manifest."""
    workspace = context.workspace
    manifest = _create_manifest(plan, _create_splits(plan, context))
    _save_review_images(plan.pairs, workspace)
    commit_revision(workspace, manifest)
    workspace.write_index(_create_index(plan, context))
    context.spools.clear_frames(pair.source for pair in plan.pairs if pair.source)
    failed_ids = {pair.id for pair in plan.pairs if pair.result.alignment_failure}
    image_keys = [_get_images_key(pair) for pair in plan.pairs if pair.is_excluded]
    workspace.remove_unused_files(failed_ids, image_keys)
    logger.info("commit: revision %s in %s", manifest.revision, workspace.directory)
    return manifest


def _create_splits(plan: Plan, context: BuildContext) -> dict[str, Split]:
    """Return the manifest's record of each split. A split that has changed gets new annotation and preview shards."""
    shards_by_split = defaultdict(list)
    for shard in plan.shards:
        assert shard.stored
        shards_by_split[shard.task.split].append(shard.stored)
    splits = {}
    for name, shards in shards_by_split.items():
        split = _find_unchanged_split(context.dataset, name, shards)
        if split is None:
            split = stage_split_metadata(context.workspace, name, shards)
        splits[name] = split
    return splits


def _find_unchanged_split(dataset: StoredDataset | None, name: str, shards: Sequence[StoredShard]) -> Split | None:
    """Return the dataset's split `name` if it consists of `shards`, and its metadata shards are intact."""
    if dataset is None:
        return None
    split = dataset.revision.manifest.splits.get(name)
    if split is None or split.shards != [stored.shard for stored in shards]:
        return None
    if split.annotations in dataset.corrupt_shards or split.preview in dataset.corrupt_shards:
        return None
    return split


def _create_manifest(plan: Plan, splits: Mapping[str, Split]) -> Manifest:
    """Return the manifest. Every list is sorted, so that the revision does not depend on the order of the sources."""
    pairs = sorted(plan.pairs, key=lambda pair: (SPLITS.index(pair.split), get_natural_sort_key(pair.id), pair.id))
    included_pairs = [pair for pair in pairs if not pair.is_excluded]
    origins = dict.fromkeys(pair.origin for pair in pairs)
    origin_indices = {origin: index for index, origin in enumerate(origins)}
    origin_counts = Counter(pair.origin for pair in included_pairs)
    most_common_origin, _ = origin_counts.most_common(1)[0]
    scenes = {name: [pair.labels[SCENE_COLUMN] for pair in included_pairs if pair.split == name] for name in splits}
    rows = plan.get_existing_rows()
    pending_records = sorted(
        plan.pending_annotations, key=lambda record: (get_natural_sort_key(record.id), record.id, record.split or "")
    )
    return Manifest(
        license=join_licenses(origin.credits for origin in origin_counts),
        credits=list(dict.fromkeys(credit for origin in origin_counts for credit in origin.credits)),
        settings=_create_origin_record(most_common_origin).settings | {MAPS_VERSION_KEY: flare_maps.MAPS_VERSION},
        splits=dict(splits),
        subsets=list(plan.subsets),
        unseen_scenes=find_unseen_scenes(scenes),
        left_out=[
            LeftOut(id=pair.id, split=pair.split, reason=pair.exclusion_reason)
            for pair in pairs
            if pair.exclusion_reason
        ],
        overrides=[
            Override(id=pair.id, split=pair.split, shift=None if pair.is_dropped else pair.shift)
            for pair in pairs
            if pair.is_dropped or pair.shift
        ],
        origins=[_create_origin_record(origin) for origin in origins],
        pairs=[
            PairRecord(
                id=pair.id,
                split=pair.split,
                origin=origin_indices[pair.origin],
                source_hash=pair.source_hash,
                content="" if pair.is_excluded else rows[pair].content_hash,
                cells=dict(pair.annotations.values),
                overruled=dict(pair.annotations.overruled),
            )
            for pair in pairs
        ],
        awaited=[
            StoredAnnotation(id=record.id, cells=dict(record.values), overruled=dict(record.overruled))
            for record in pending_records
        ],
    )


def _create_origin_record(origin: Origin) -> OriginRecord:
    settings = asdict(origin.settings)
    if origin.simulation:
        settings["simulation"] = dict(origin.simulation)
    json_settings = json.loads(json.dumps(settings))  # converts tuples to lists
    return OriginRecord(credits=list(origin.credits), settings=json_settings, recipe=origin.algorithm_version)


def _create_index(plan: Plan, context: BuildContext) -> WorkspaceIndex:
    """Return the workspace's next index, with the file hashes and the command that supplied each pair."""
    directory = context.workspace.directory
    invocation = context.request.invocation
    sources = [pin_source(path) for path in invocation.sources if path.resolve() != directory]
    supplied_ids = [
        pair.id for pair in plan.pairs if pair.source or (pair.row and pair.row.shard.directory != directory)
    ]
    supplier = SourceCommand.from_arguments(
        directory, invocation.command, [*sources, *invocation.source_options], supplied_ids
    )
    suppliers = context.index.merge_source_commands(supplier, [pair.id for pair in plan.pairs])
    file_hashes = context.hasher.hashes
    if all(pair.source for pair in plan.pairs):  # then the hashes that were not requested belong to obsolete files
        current_fingerprints = context.hasher.requested_fingerprints & file_hashes.keys()
        file_hashes = {fingerprint: file_hashes[fingerprint] for fingerprint in current_fingerprints}
    return WorkspaceIndex(file_hashes=file_hashes, suppliers=suppliers)


def _get_images_key(pair: PlannedPair) -> str:
    return get_review_images_key(pair.source_hash, pair.split, pair.id)


def _save_review_images(pairs: Sequence[PlannedPair], workspace: Workspace) -> None:
    """Save review images of the dropped pairs that have none, so that the report can still show them."""

    def save_images(pair: PlannedPair) -> None:
        stored_row = pair.row
        if stored_row is None and pair.previous:
            stored_row = pair.previous.row
        # A pair is often dropped because it cannot be read.
        with suppress(UdcsitError, FileNotFoundError):
            if stored_row:
                job = CopyRowJob.from_row(stored_row)
                row = copy_row(job, map_shard(job.directory, job.shard, lock=False))
            elif pair.source:
                row = build_row(create_build_job(pair.source, pair.origin, pair.shift))
            else:
                return
            workspace.write_review_images(_get_images_key(pair), render_review_images(row.values, row.jpegs))

    unsaved_pairs = (
        pair for pair in pairs if pair.is_dropped and not workspace.read_review_images(_get_images_key(pair))
    )
    list(map_on_threads(save_images, unsaved_pairs))
