"""The commands that distribute a dataset: `publish` and `export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import DatasetArgument, JsonOption, OutputOption, SplitOption, WhereOption, parse_where
from .output import print_json


def run_publish(
    dataset: DatasetArgument,
    target: Annotated[
        str,
        Argument(
            help="A Hub repo (owner/name), a URL such as s3://bucket/path, or a directory that starts with '/' or '.'."
        ),
    ],
    tag: Annotated[str, Option(metavar="NAME", help="The revision's immutable tag, such as v1.0.0.")],
    public: Annotated[bool, Option("--public", help="Make a new Hub repo public.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the changes, and publish nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Publish an immutable revision to the Hub, a bucket or a directory."""
    from rich.filesize import decimal

    from udcsit_datasets.io.urls import redact_url

    from ..commands.publish import publish

    publication = publish(dataset, target, tag=tag, public=public, dry_run=dry_run, progress=True)
    if as_json:
        print_json(asdict(publication))
        return
    tagged_target = f"{redact_url(target)}@{tag}"
    if publication.status == "unchanged":
        title = f"{tagged_target} is already revision {publication.revision}."
    else:
        verb = "Would publish" if dry_run else "Published"
        transfer = f"{publication.shards_sent} new shards, {decimal(publication.bytes_sent)}"
        title = f"{verb} revision {publication.revision} as {tagged_target}: {transfer}"
    print(title, *publication.changes, *publication.remarks, sep="\n  ")


def run_export(
    dataset: DatasetArgument = "udcsit",
    output: OutputOption = Path("udcsit-export"),
    split: SplitOption = None,
    where: WhereOption = None,
) -> None:
    """Write the official .npy layout and annotation file."""
    from ..commands.export import export

    # The function validates `split`, which its signature types as a literal.
    filters: dict[str, Any] = {"split": split, "where": parse_where(where)}
    pair_count = export(dataset, output, **filters, progress=True)
    print(f"Exported {pair_count} pairs to {output}")
