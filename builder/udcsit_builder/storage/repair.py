"""Command lines that repair a corrupt dataset or apply corrections to a dataset."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from udcsit_datasets.errors import format_truncated_list
from udcsit_datasets.format.manifest import Manifest, Shard
from udcsit_datasets.io.revisions import REVISIONS_DIRECTORY_NAME, TAG_PATTERN, Revision, find_published_directory
from udcsit_datasets.io.urls import is_http_url, resolve_file_url

from .workspace import CommandArgument, SourceCommand, Workspace, format_command_line

_LOCAL_COPY_DIRECTORY = "./udcsit-copies"
_CORRECTED_DIRECTORY = "udcsit-corrected"


@dataclass(frozen=True)
class RepairAdvice:
    """Instructions for repairing a dataset.

    Attributes:
        message: The text for the user.
        command: The command line, if one is known that has no placeholder.
    """

    message: str
    command: str | None = None


def get_repair_advice(revision: Revision, corrupt_shards: Collection[Shard]) -> RepairAdvice:
    """Explain how to repair `revision`. `corrupt_shards` is empty if only metadata files are corrupt."""
    if revision.store:
        return _get_url_repair_advice(revision.store.describe_file())
    directory = revision.directory
    if revision.repo:
        return RepairAdvice(
            "To repair it, delete those files and the targets of their symlinks. They are then downloaded again."
        )
    if find_published_directory(directory):
        if not corrupt_shards:
            return RepairAdvice("Its pairs are intact. To restore the other files, publish it again under a new tag.")
        return _get_republishing_advice(directory.parents[1], directory.name)

    # The `annotations` and `preview` configs need no source, since they are recomputed from the pixels.
    source_commands = find_source_commands(directory, _find_pair_ids(revision.manifest, corrupt_shards))
    if source_commands is None:
        template = format_command_line("build", directory, "SOURCE", "--mend", "-o", directory)
        return RepairAdvice(
            f"To repair it, run this with the pairs' source files, or a copy of the dataset, as SOURCE: {template}"
        )
    return _plan_repair(directory, source_commands)


def _get_url_repair_advice(url: str) -> RepairAdvice:
    """Explain how to repair the dataset directory at `url`."""
    target, separator, tag = url.rpartition(f"/{REVISIONS_DIRECTORY_NAME}/")
    if not separator or not TAG_PATTERN.fullmatch(tag):
        return RepairAdvice(f"To repair it, copy those files from an intact copy of the dataset to {url}")
    if is_http_url(url):
        advice = _get_republishing_advice("TARGET", tag)
        return RepairAdvice(f"{advice.message}\nTARGET is the directory or bucket that {target} serves.")
    return _get_republishing_advice(target, tag)


def _get_republishing_advice(target: CommandArgument, tag: str) -> RepairAdvice:
    template = format_command_line("publish", "DATASET", target, "--tag", tag)
    return RepairAdvice(f"To repair it, publish an intact copy again, as DATASET in: {template}")


def _find_pair_ids(manifest: Manifest, shards: Collection[Shard]) -> set[str]:
    """Return the ids of the pairs in `shards`. A row without a pair record gets "", which matches no source command."""
    excluded_pairs = {(pair.split, pair.id) for pair in manifest.left_out}
    pair_ids: set[str] = set()
    for name, split in manifest.splits.items():
        stored_ids = iter(
            [pair.id for pair in manifest.pairs if pair.split == name and (name, pair.id) not in excluded_pairs]
        )
        for shard in split.shards:
            ids_in_shard = [next(stored_ids, "") for _ in range(shard.rows)]
            if shard in shards:
                pair_ids.update(ids_in_shard)
    return pair_ids


def _plan_repair(directory: Path, source_commands: Sequence[SourceCommand]) -> RepairAdvice:
    """Compose the command that repairs the dataset in `directory` by repeating `source_commands`."""
    build_arguments, other_commands = resolve_source_commands(directory, source_commands)
    if len(source_commands) == 1 and source_commands[0].command == "simulate":
        command = format_command_line(*other_commands[0], "--mend", "-o", directory)
        return RepairAdvice(f"To repair it, run: {command}", command)

    intermediates = plan_intermediate_datasets(directory, other_commands)
    sources = [*intermediates, *(argument for arguments in build_arguments for argument in arguments)]
    build_command = format_command_line("build", directory, *sources, "--mend", "-o", directory)
    command = " && ".join([*intermediates.values(), build_command])
    message = f"To repair it, run: {command}"
    if intermediates:
        message += f"\nThen you may delete {format_truncated_list(intermediates)}"
    return RepairAdvice(message, command)


def find_source_commands(directory: Path, pair_ids: set[str]) -> list[SourceCommand] | None:
    """Return the commands that supplied the frames of `pair_ids` to the dataset in `directory`.

    The result is None if a pair has no recorded command, or if a path among the commands' arguments no longer exists.
    """
    recorded_commands = Workspace(directory).read_index().suppliers
    commands = [command for command in recorded_commands if pair_ids.intersection(command.ids)]
    arguments = [argument for command in commands for argument in command.resolve_arguments(directory)]
    if not all(argument.exists() for argument in arguments if isinstance(argument, Path)):
        return None
    supplied_ids = {pair_id for command in commands for pair_id in command.ids}
    return commands if pair_ids <= supplied_ids else None


def resolve_source_commands(
    directory: Path, source_commands: Iterable[SourceCommand]
) -> tuple[list[list[CommandArgument]], list[list[CommandArgument]]]:
    """Return the arguments of each `build` command, and the name followed by the arguments of each other command."""
    build_arguments = []
    other_commands: list[list[CommandArgument]] = []
    for source_command in source_commands:
        arguments = source_command.resolve_arguments(directory)
        if source_command.command == "build":
            build_arguments.append(arguments)
        else:
            other_commands.append([source_command.command, *arguments])
    return build_arguments, other_commands


def plan_intermediate_datasets(directory: Path, commands: Sequence[Sequence[CommandArgument]]) -> dict[Path, str]:
    """Redirect commands such as `simulate` to datasets that `build`, which alone takes several sources, can read.

    Args:
        directory: The dataset that needs the frames. The intermediate datasets are its siblings.
        commands: Each command's name and arguments, without `-o`.

    Returns:
        The command line that writes each intermediate dataset, by that dataset's path.
    """
    command_lines = {}
    for number, command in enumerate(commands, start=1):
        path = directory.with_name(f"{directory.name}-part-{number}")
        command_lines[path] = format_command_line(*command, "-o", path)
    return command_lines


def format_rebuild_command(
    revision: Revision, dataset_argument: str, *options: CommandArgument, sources: Sequence[CommandArgument] = ()
) -> str:
    """Format the `udcsit build` command that updates a dataset. A published revision is built into a new directory.

    A build does not read URLs, so a revision at a URL is first copied to a local directory.

    Args:
        revision: The dataset.
        dataset_argument: The dataset as the user named it on the command line.
        *options: Further arguments of the command.
        sources: The arguments that supply the frames of the dataset's pairs, if the update needs them.
    """
    if revision.store:
        tag = revision.manifest.revision
        copy_command = format_command_line(
            "publish", revision.store.describe_file(), _LOCAL_COPY_DIRECTORY, "--tag", tag
        )
        local_copy = f"{_LOCAL_COPY_DIRECTORY}@{tag}"
        build_command = format_command_line("build", local_copy, *sources, *options, "-o", _CORRECTED_DIRECTORY)
        return f"{copy_command} && {build_command}"
    dataset_argument = str(resolve_file_url(dataset_argument))
    is_published = revision.repo or find_published_directory(revision.directory)
    pinned_dataset = dataset_argument
    if revision.repo and "@" not in dataset_argument:
        pinned_dataset = f"{dataset_argument}@{revision.directory.name}"
    repair_options = ["--mend"] if sources and not is_published else []
    output = _CORRECTED_DIRECTORY if is_published else dataset_argument
    return format_command_line("build", pinned_dataset, *sources, *repair_options, *options, "-o", output)
