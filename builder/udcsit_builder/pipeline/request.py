"""The input of the pipeline: the request that a command creates from its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from udcsit_datasets.format.manifest import Credit, Manifest

from ..sources.discovery import DiscoveryResult
from ..storage.workspace import CommandArgument, format_command_line
from .execution import ExecutionOptions
from .subsets import SubsetSelection


@dataclass(frozen=True)
class Invocation:
    """The command line that is equivalent to a request, for messages that suggest a follow-up command.

    Attributes:
        command: "build" or "simulate".
        sources: The positional arguments.
        source_options: The options that are required to get the same pairs from `sources` again.
        other_options: The remaining options, except `-o`.
    """

    command: str
    sources: Sequence[Path] = ()
    source_options: Sequence[CommandArgument] = ()
    other_options: Sequence[CommandArgument] = ()

    def format_command(self, output: Path, *first_sources: Path) -> str:
        """Return the shell command with `output` as `-o`, and with `first_sources` inserted before `sources`."""
        return format_command_line(
            self.command, *first_sources, *self.sources, *self.source_options, *self.other_options, "-o", output
        )


@dataclass(frozen=True)
class BuildRequest:
    """The validated arguments of one build.

    Attributes:
        invocation: The equivalent command line.
        output: The dataset's resolved directory.
        execution: How the shard tasks run.
        sources: The directories, archives, pair lists and datasets in which to discover pairs.
        generated_pairs: Source pairs that need no discovery, instead of `sources`.
        pair_lists: The tables that `--pairs` names.
        annotation_files: The tables that `--annotations` and `--overrides` name, in that order.
        explicit_settings: The settings that the user passed, by field name of `Settings`.
        credit: The credit for the source pairs that have none of their own.
        selection: The subset of the pairs to build.
        source_manifests: The manifests of the datasets from which `generated_pairs` derive.
        compact: Whether to compress the frames. None keeps the dataset's current form.
        repair: Whether the sources only supply frames for the dataset's existing pairs (`--mend`).
        replace: Whether the build may remove pairs, or discard pixels that the sources cannot reproduce.
        dry_run: Whether to stop after planning.
        check_roles: Whether to fail if the GT and the input appear to be swapped.
    """

    invocation: Invocation
    output: Path
    execution: ExecutionOptions
    sources: Sequence[Path] = ()
    generated_pairs: DiscoveryResult | None = None
    pair_lists: Sequence[Path] = ()
    annotation_files: Sequence[Path] = ()
    explicit_settings: Mapping[str, Any] = field(default_factory=dict)
    credit: Credit | None = None
    selection: SubsetSelection = field(default_factory=SubsetSelection)
    source_manifests: Sequence[Manifest] = ()
    compact: bool | None = None
    repair: bool = False
    replace: bool = False
    dry_run: bool = False
    check_roles: bool = True

    @property
    def is_repair_only(self) -> bool:
        """Whether every pair must be rebuilt exactly as it was stored, so that no setting is detected again."""
        return self.repair and not (self.annotation_files or self.explicit_settings)
