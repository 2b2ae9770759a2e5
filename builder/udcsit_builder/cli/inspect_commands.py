"""The commands that inspect datasets: `info`, `verify`, `report`, `scenes`, `audit`, `diff` and `compare`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from .options import DatasetArgument, JsonOption, OutputOption, SplitOption, parse_figure_format
from .output import print_columns, print_json, print_table, validate_output_file, write_output_file

if TYPE_CHECKING:
    from ..commands.scenes import SceneGrouping

_NON_HTML_SUFFIXES = (".pdf", ".png", ".jpg", ".svg", ".csv", ".xlsx", ".json", ".md")

LimitOption = Annotated[int | None, Option(metavar="N", help="Use only this many pairs, evenly spaced.", min=1)]


def run_info(dataset: DatasetArgument = "udcsit", as_json: JsonOption = False) -> None:
    """Count the pairs by label and split."""
    from udcsit_datasets.format.scene_column import SceneOverlap
    from udcsit_datasets.io.revisions import open_revision

    from ..commands.info import describe_dataset

    metadata = describe_dataset(open_revision(dataset))
    if as_json:
        print_json(metadata)
        return
    size = f"{metadata['bytes'] / 1e9:.2f} GB"
    if metadata["compact"]:
        size += " (compact)"
    title = f"Revision {metadata['revision']}, {size}, licence {metadata['license']}"
    if metadata["simulated"]:
        title += ", simulated"
    print(title, *metadata["subsets"], sep="\n")
    for name, split in metadata["splits"].items():
        shape = "×".join(map(str, split["shape"]))
        suffix = "" if split["has_gt"] else ", inputs only"
        print(f"{name}: {shape} {split['dtype']}{suffix}")
    print(f"excluded: {len(metadata['left_out'])}")
    print(f"maps: version {metadata['maps_version']}")
    if metadata["scenes"]:
        for line in SceneOverlap(**metadata["scenes"]).format_lines():
            print(line)
    print()
    print_columns(metadata["counts"])


def run_verify(dataset: DatasetArgument = "udcsit", as_json: JsonOption = False) -> None:
    """Verify every shard's hash and row count."""
    from udcsit_datasets.io.revisions import open_revision

    from ..commands.verify import verify_dataset

    revision = open_revision(dataset)
    revision_id = revision.manifest.revision
    result = verify_dataset(revision, progress=True)
    if as_json:
        repair_command = result.advice.command if result.advice else None
        print_json(
            {"revision": revision_id, "shards": result.shard_count, "damaged": result.errors, "mend": repair_command}
        )
    elif result.advice:
        print(*result.errors, result.advice.message, sep="\n")
    else:
        print(f"All {result.shard_count} shards of revision {revision_id} are intact.")
    raise Exit(1 if result.errors else 0)


def run_report(dataset: DatasetArgument = "udcsit", output: OutputOption = Path("report.html")) -> None:
    """Write an HTML page for reviewing and correcting the pairs."""
    from udcsit_datasets.io.revisions import open_revision

    from ..commands.report import render_report

    _validate_overwrite(output, b"<!doctype html>", "an HTML page")
    if output.suffix.lower() in _NON_HTML_SUFFIXES:
        raise BadParameter(f"the report is an HTML page; write {output.with_suffix('.html')}", param_hint="-o")
    html = render_report(open_revision(dataset), dataset, progress=True)
    write_output_file(output, html)
    print(f"Wrote {output}")


def run_scenes(
    dataset: DatasetArgument = "udcsit",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the scenes to this .csv file, for `build --annotations`."),
    ] = None,
    resplit: Annotated[
        bool, Option("--resplit", help="Also assign new splits, such that each scene is in only one split.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", help="The random seed for --resplit.", min=0)] = 0,
    as_json: JsonOption = False,
) -> None:
    """Find the scenes that occur in more than one split.

    Pairs are grouped by overlapping images, and by the dataset's existing scenes. The dataset does not change until
    you apply the annotation file.
    """
    from udcsit_datasets.io.revisions import open_revision

    from ..commands.scenes import find_scenes
    from ..storage.repair import format_rebuild_command

    if output:
        if output.suffix.lower() != ".csv":
            raise BadParameter(f"{output} must end in .csv", param_hint="-o")
        header = "Filename,Scene".encode("utf-8-sig")
        _validate_overwrite(output, header, "an annotation file that `udcsit scenes` wrote")
    elif resplit:
        raise BadParameter(
            "the new splits are written to an annotation file; add -o scenes.csv", param_hint="--resplit"
        )
    revision = open_revision(dataset)
    grouping = find_scenes(revision, resplit, seed, progress=True)
    if output:
        _write_with_backup(output, grouping.to_annotation_file())
    if as_json:
        print_json(grouping.to_dict())
        return
    _print_scenes(grouping)
    if output:
        build_command = format_rebuild_command(revision, dataset, "--annotations", output)
        print(f"\nWrote {output}. To apply it:\n  {build_command}")


def run_audit(
    dataset: DatasetArgument = "udcsit",
    split: SplitOption = None,
    matcher: Annotated[
        str, Option(metavar="sift|loftr", help="The keypoint matcher. loftr downloads its weights.")
    ] = "sift",
    worst: Annotated[int, Option(metavar="N", help="The number of pairs to list, lowest PCK first.", min=0)] = 10,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure alignment as the percentage of correct keypoints (PCK)."""
    from udcsit_datasets.io.revisions import open_revision

    from ..analysis.keypoints import PCK_ALPHAS
    from ..commands.audit import audit_pairs, compute_mean_pck
    from ..storage.pixel_reader import sample_rows_with_gt, select_rows

    split_rows = select_rows(open_revision(dataset), split)
    results = audit_pairs(sample_rows_with_gt(split_rows, limit), matcher, progress=True)
    mean_pck = compute_mean_pck(results)
    if as_json:
        print_json({"matcher": matcher, "overall": mean_pck, "pairs": [asdict(result) for result in results]})
        return
    scored_results = [result for result in results if result.pck]
    table: list[list[object]] = [["PCK in %, worst first", "matches", *(f"α={alpha}" for alpha in PCK_ALPHAS)]]
    if mean_pck:
        table.append([f"Mean of {len(scored_results)} pairs", "", *mean_pck.values()])
    for result in scored_results[:worst]:
        assert result.pck
        table.append([f"{result.split}/{result.id}", result.matches, *result.pck.values()])
    print_table(table)
    unscored_names = [f"{result.split}/{result.id}" for result in results if not result.pck]
    if unscored_names:
        print(f"Too few matches to compute the PCK ({len(unscored_names)}): {', '.join(unscored_names)}")


def run_diff(old: DatasetArgument, new: DatasetArgument, as_json: JsonOption = False) -> None:
    """List the pairs that differ between two revisions."""
    from ..commands.diff import diff_revisions

    pairs_by_change = asdict(diff_revisions(old, new))
    if as_json:
        print_json(pairs_by_change)
        return
    totals = []
    for change, pairs in pairs_by_change.items():
        change_name = change.replace("_", " ")
        totals.append(f"{len(pairs)} {change_name}")
        for pair in pairs:
            changed_columns = pair.get("changes", {})
            details = ", ".join(f"{name} {before} -> {after}" for name, (before, after) in changed_columns.items())
            print(f"{change_name:15}{pair['split']}/{pair['id']}  {details}".rstrip())
    print(", ".join(totals))


def run_compare(
    datasets: Annotated[list[str], Argument(help="The datasets to compare.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The plot of the histograms, as .png, .svg or .pdf.")
    ] = Path("compare.png"),
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the properties and statistics of datasets."""
    from udcsit_datasets.io.revisions import open_revision
    from udcsit_datasets.io.urls import redact_url

    from ..commands.compare import plot_histograms, profile_dataset

    file_format = parse_figure_format(output)
    revisions = {redact_url(dataset): open_revision(dataset) for dataset in datasets}
    profiles = {dataset: profile_dataset(revision, limit, progress=True) for dataset, revision in revisions.items()}
    write_output_file(output, plot_histograms(profiles, file_format))
    if as_json:
        print_json(
            {dataset: result.summary | {"histograms": result.histograms} for dataset, result in profiles.items()}
        )
        return
    columns = {}
    for dataset, result in profiles.items():
        columns[dataset] = {name.replace("_", " "): value for name, value in result.summary.items()}
    print_columns(columns)
    print(f"\nWrote the histograms to {output}")


def _print_scenes(grouping: SceneGrouping) -> None:
    """Print the scene overlap between the splits, the merged scenes, and the effect of any new splits."""
    print(*grouping.compute_overlap().format_lines(), sep="\n")
    for scene, merged_scenes in grouping.merged_scenes.items():
        print(f"The scene {scene} is merged with {', '.join(merged_scenes)}, since their images overlap.")
    if grouping.new_splits:
        new_overlap = grouping.compute_overlap(use_new_splits=True)
        moved_count = sum(old != new for old, new in zip(grouping.splits, grouping.new_splits, strict=True))
        split_sizes = ", ".join(f"{counts['total']:,} {split}" for split, counts in new_overlap.pairs.items())
        print(
            f"\nThe new splits move {moved_count:,} pairs, and have {split_sizes}.",
            *new_overlap.format_lines(),
            sep="\n",
        )


def _validate_overwrite(path: Path, expected_prefix: bytes, file_description: str) -> None:
    """Raise unless `path` is a valid output that is new, empty, or starts with `expected_prefix` (ignoring case)."""
    validate_output_file(path)
    if not path.is_file():
        return
    with path.open("rb") as file:
        prefix = file.read(len(expected_prefix))
    if prefix and prefix.lower() != expected_prefix.lower():
        raise BadParameter(f"{path} exists, and is not {file_description}; pass another path", param_hint="-o")


def _write_with_backup(path: Path, content: bytes) -> None:
    """Write `content` to `path`. An existing file that differs is renamed first, since the user may have edited it."""
    from udcsit_datasets.io.files import compute_sha256

    if path.exists() and path.read_bytes() != content:
        backup_path = path.with_name(f"{path.name}.{compute_sha256(path)[:8]}.orig")
        path.replace(backup_path)
        print(f"Renamed the previous {path} to {backup_path}", file=sys.stderr)
    write_output_file(path, content)
