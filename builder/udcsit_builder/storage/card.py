"""The dataset card, the datasheet and the licence file.

The card's YAML metadata also tells the upstream `load_dataset` which shards to read. All text that this module produces
is stored in datasets.
"""

import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from udcsit_datasets.format.manifest import CONFIGS, PAIRS_CONFIG, UNKNOWN_LICENSE, Manifest, join_licenses
from udcsit_datasets.io.markup import escape_markdown

from .annotations import compute_scene_overlap, count_labels

DATASHEET_FILENAME = "DATASHEET.md"
LICENSE_FILENAME = "LICENSE"
_HUB_LICENSE_IDS = (
    "cc0-1.0",
    "cc-by-4.0",
    "cc-by-sa-4.0",
    "cc-by-nc-4.0",
    "cc-by-nc-sa-4.0",
    "cc-by-nd-4.0",
    "cc-by-nc-nd-4.0",
    "mit",
    "apache-2.0",
    "bsd-3-clause",
    "unknown",
)
_MAX_LICENSE_ID_LENGTH = 80


def read_template(filename: str) -> str:
    """Return the text of a file in the package's `templates` directory."""
    return (resources.files("udcsit_builder") / "templates" / filename).read_text("utf-8")


def render_card(directory: Path, manifest: Manifest, tag: str | None, **context: Any) -> str:
    """Render the dataset card, with its YAML metadata.

    Args:
        directory: The directory that has the dataset's annotation shards.
        manifest: The dataset's manifest.
        tag: The tag of a published revision.
        **context: For a published card, the `changes` since the previous revision and, on the Hub, the `repo`.
    """
    title = " + ".join(dict.fromkeys(credit.name for credit in manifest.credits)) or "Under-display camera pairs"
    overlap = compute_scene_overlap(directory, manifest)
    body = _compile_card_template().render(
        manifest=manifest,
        name=title,
        tag=tag,
        counts=count_labels(directory, manifest),
        overlap={"lines": overlap.format_lines} if overlap else None,  # The template calls `overlap.lines()`.
        moved=sum(bool(pair.overruled.get("split")) for pair in manifest.pairs),
        origins=_describe_origins(manifest),
        **context,
    )
    metadata = yaml.safe_dump(_build_metadata(manifest, title), sort_keys=False)
    return f"---\n{metadata}---\n{body}"


def render_license_file(manifest: Manifest) -> str | None:
    """Render the file that the Hub requires for a licence that it has no id for. Return None for any other licence."""
    if _build_license_metadata(manifest)["license"] != "other":
        return None
    lines = [f"Licence: {manifest.license}", ""]
    for credit in manifest.credits:
        terms = credit.license or UNKNOWN_LICENSE
        lines.append(f"{credit.name}, by {credit.authors}: {terms}. {credit.url}".strip())
    return "\n".join(lines) + "\n"


@cache
def _compile_card_template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters["text"] = escape_markdown
    return environment.from_string(read_template("card.md"))


def _describe_origins(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the rows of the card's table of origins."""
    return [
        {
            "pairs": pair_count,
            "credit": " + ".join(credit.name for credit in origin.credits) or "not stated",
            "licence": join_licenses([origin.credits]),
            "simulated": any(credit.simulated for credit in origin.credits),
            "treatment": _describe_processing(origin.settings),
        }
        for origin, pair_count in manifest.count_pairs_by_origin()
    ]


def _describe_processing(settings: dict[str, Any]) -> str:
    """Describe what a build with `settings` did to the frames."""
    if "simulation" in settings:
        return "inputs simulated"
    align = settings.get("align")
    warp = settings.get("warp", "none")
    crop = settings.get("crop")
    cropped = "cropped to {}×{}".format(*crop) if crop else "cropped"
    if align == "none":
        return f"not aligned, and {cropped}" if crop else "not aligned"
    if warp != "none":
        return f"aligned and {cropped}, with the GT resampled ({warp})"
    if align == "auto" and not crop and not settings.get("needs_shifts"):
        return "aligned and cropped if they came unaligned"
    return f"aligned and {cropped}"


def _build_metadata(manifest: Manifest, title: str) -> dict[str, Any]:
    tags = ["under-display-camera", "image-restoration"]
    if manifest.simulated:
        tags.append("synthetic")
    return {
        "pretty_name": title,
        **_build_license_metadata(manifest),
        "task_categories": ["image-to-image"],
        "tags": tags,
        "configs": [_build_config_metadata(manifest, config) for config in CONFIGS],
    }


def _build_license_metadata(manifest: Manifest) -> dict[str, str]:
    tokens = re.findall(r"[a-z0-9.]+", manifest.license.lower())
    license_id = "-".join(tokens)[:_MAX_LICENSE_ID_LENGTH].strip("-.")
    if license_id in _HUB_LICENSE_IDS:
        return {"license": license_id}
    return {"license": "other", "license_name": license_id or "own-terms", "license_link": LICENSE_FILENAME}


def _build_config_metadata(manifest: Manifest, config: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"config_name": config}
    if config == PAIRS_CONFIG:
        metadata["default"] = True
    metadata["description"] = manifest.description
    # The upstream loader takes its columns from the first split, so a split without GT must come last.
    metadata["data_files"] = [
        {"split": name, "path": [shard.path for shard in split.get_shards(config)]}
        for name, split in manifest.splits.items()
    ]
    return metadata
