"""`udcsit report`: a self-contained page for reviewing a dataset, which produces an annotation file of overrides."""

from collections import Counter

import jinja2

from udcsit_datasets.format.manifest import MANIFEST_FILENAME
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.labels import FLARES, LABEL_GROUPS, LABELS

from ...storage.annotations import compute_scene_overlap, count_labels
from .cards import OVERLAY_COLORS, PairState, build_cards
from .corrections import compose_override_commands
from .plots import render_plots

_LABEL_TITLES = {"environment": "Place", "time_of_day": "Time of day", "light_source": "Light"}


def render_report(revision: Revision, dataset_argument: str = "udcsit", progress: bool = False) -> str:
    """Render the report as HTML.

    Args:
        revision: The dataset.
        dataset_argument: The dataset as the user named it, for the command that the page shows.
        progress: Show progress on stderr.
    """
    manifest = revision.manifest
    directory = revision.fetch_shards(
        shard for split in manifest.splits.values() for shard in (split.annotations, split.preview)
    )
    cards = build_cards(revision, progress)
    state_counts = Counter(card["state"] for card in cards)
    overlap = compute_scene_overlap(directory, manifest)
    annotation_filename = f"review-{manifest.revision[:8]}.csv"
    script_data = {
        "revision": manifest.revision,
        # This distinguishes the build from an earlier one that had the same revision. A URL has no such time.
        "buildTime": 0 if revision.store else (revision.directory / MANIFEST_FILENAME).stat().st_ctime,
        "annotationFilename": annotation_filename,
        "commands": compose_override_commands(revision, dataset_argument, annotation_filename),
        "labels": {label: _describe_label(label) for label in LABELS},
        "mapColors": OVERLAY_COLORS,
        "sharedScenes": overlap.crossing if overlap else [],
        "cards": cards,
    }
    return _load_page_template().render(
        manifest=manifest,
        label_counts=count_labels(directory, manifest),
        warning_count=state_counts[PairState.WARNING],
        auto_excluded_count=state_counts[PairState.AUTO_EXCLUDED],
        dropped_count=state_counts[PairState.DROPPED],
        scene_summary=" ".join(overlap.format_lines()) if overlap else "",
        plots=render_plots(cards),
        script_data=script_data,
    )


def _load_page_template() -> jinja2.Template:
    loader = jinja2.PackageLoader("udcsit_builder", "templates/report")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    # This also removes the default `sort_keys`, so the JSON keeps its insertion order.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html")


def _describe_label(label: str) -> dict[str, object]:
    """Return a label's `title`, and its `options` as [value in an annotation file, text in the table of counts]."""
    if label in FLARES:
        options = [["yes", "yes"], ["no", "no"]]
    else:
        options = [[condition[label], title] for title, condition in LABEL_GROUPS.items() if label in condition]
    return {"title": _LABEL_TITLES.get(label, label.title()), "options": [*options, ["unknown", "unknown"]]}
