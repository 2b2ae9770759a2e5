"""A stateful property test: after any sequence of builds, the dataset equals an in-memory model."""

import multiprocessing
import shutil
import signal
import tempfile
from functools import cache
from pathlib import Path

import datasets
import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.crashes import run_failing_build
from support.pairs import make_pair, make_source, write_lines
from udcsit_builder import Credit, build
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.manifest import Manifest

SIZE = (40, 40)
CROP = (32, 32)
IDS_BY_SOURCE = {"a": ("1", "2", "3"), "b": ("4", "5"), "c": ("6",)}
CREDIT_BY_SOURCE = {
    "a": Credit(name="Own captures", authors="Lab A", license="cc-by-nc-sa-4.0", rehostable=True),
    "b": Credit(name="Own captures", authors="Lab B", license="cc0-1.0", rehostable=True),
    "c": None,
}
SOURCE_BY_ID = {pair_id: source for source, pair_ids in IDS_BY_SOURCE.items() for pair_id in pair_ids}

SOURCES = st.sampled_from(list(IDS_BY_SOURCE))
PAIR_IDS = st.sampled_from(list(SOURCE_BY_ID))
# An override is (column, value).
OVERRIDES = st.one_of(
    st.tuples(st.just("light"), st.sampled_from([0, 1, 2, 3, None])),
    st.tuples(st.just("split"), st.sampled_from(["train", "validation", "test"])),
    st.tuples(st.just("drop"), st.booleans()),
    st.tuples(st.just("shift"), st.sampled_from([(1, -2), (-3, 0), None])),
)


def make_initial_state(pair_id):
    return {
        "seed": int(pair_id),
        "light": int(pair_id) % 4,
        "split": "validation" if pair_id == "2" else "train",
        "drop": False,
        "shift": None,
    }


def is_override_allowed(pair_id, override):
    """Pair 1 is never dropped, so that the dataset is never empty."""
    return (pair_id, override) != ("1", ("drop", True))


@cache
def hash_expected_frames(seed, shift):
    gt, lq = make_pair(seed, SIZE)
    dy, dx = shift
    frames = gt[:, 4:36, 4:36], lq[:, 4 + dy : 36 + dy, 4 + dx : 36 + dx]
    return hash(np.stack(frames).tobytes())


def read_rows(open_dataset, directory):
    """Return (light source, pixel hash) by (split, id)."""
    rows = {}
    for split, dataset in open_dataset(directory).items():
        table = dataset.with_format("arrow")[:]
        for index, pair_id in enumerate(table["id"].to_pylist()):
            frames = [pc.list_flatten(table[role][index].value.values, recursive=True) for role in ("gt", "lq")]
            pixels = np.concatenate([frame.to_numpy() for frame in frames])
            rows[split, pair_id] = table["light_source"][index].as_py(), hash(pixels.tobytes())
    return rows


def read_credits(directory):
    """Return the credits of each stored pair by id."""
    manifest = Manifest.from_directory(directory)
    excluded_ids = {pair.id for pair in manifest.left_out}
    return {pair.id: manifest.origins[pair.origin].credits for pair in manifest.pairs if pair.id not in excluded_ids}


class BuildHistoryMachine(RuleBasedStateMachine):
    @initialize()
    def build_initial_dataset(self):
        self.root = Path(tempfile.mkdtemp())
        self.output_directory = self.root / "out"
        self.source_directories = {source: self.root / source for source in IDS_BY_SOURCE}
        self.model = {pair_id: make_initial_state(pair_id) for pair_id in SOURCE_BY_ID}
        for source, pair_ids in IDS_BY_SOURCE.items():
            make_source(self.source_directories[source], map(int, pair_ids), SIZE)
        # One annotation file has every record, so the annotations of the other sources are pending.
        rows = (f"{pair_id},{state['split']},{state['light']}" for pair_id, state in self.model.items())
        write_lines(self.root / "a/labels.csv", "id,split,light", *rows)
        self.added_sources = ["a"]
        build(self.root / "a", self.output_directory, align="none", crop=CROP, credit=CREDIT_BY_SOURCE["a"])

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root, ignore_errors=True)

    def get_added_directories(self):
        return [self.source_directories[source] for source in self.added_sources]

    def get_expected_rows(self):
        rows = {}
        for pair_id, state in self.model.items():
            if SOURCE_BY_ID[pair_id] in self.added_sources and not state["drop"]:
                pixel_hash = hash_expected_frames(state["seed"], state["shift"] or (0, 0))
                rows[state["split"], pair_id] = state["light"], pixel_hash
        return rows

    def get_expected_credits(self):
        credits = {}
        for _, pair_id in self.get_expected_rows():
            credit = CREDIT_BY_SOURCE[SOURCE_BY_ID[pair_id]]
            credits[pair_id] = [credit] if credit else []
        return credits

    def write_override_file(self, pair_id, override):
        column, value = override
        if column == "shift":
            header = "id,dy,dx"
            values = value or (None, None)
        else:
            header = f"id,{column}"
            values = (value,)
        fields = ["unknown" if field is None else str(field) for field in values]
        return write_lines(self.root / "fix.csv", header, ",".join([pair_id, *fields]))

    @rule(include_dataset=st.booleans())
    def rebuild_unchanged_sources(self, include_dataset):
        sources = self.get_added_directories()
        if include_dataset:
            sources.insert(0, self.output_directory)
        assert build(sources, self.output_directory).shards_written == 0

    @rule(source=SOURCES)
    def add_source(self, source):
        sources = [self.output_directory, self.source_directories[source]]
        build(sources, self.output_directory, credit=CREDIT_BY_SOURCE[source])
        self.added_sources = sorted({*self.added_sources, source})

    @rule(
        pair_id=PAIR_IDS,
        override=OVERRIDES,
        from_files=st.booleans(),
        option=st.sampled_from(["annotations", "overrides"]),
    )
    def apply_override(self, pair_id, override, from_files, option):
        if not is_override_allowed(pair_id, override):
            return
        column, value = override
        needs_files = column == "shift" or override == ("drop", False)
        sources = self.get_added_directories() if from_files or needs_files else self.output_directory
        build(sources, self.output_directory, **{option: self.write_override_file(pair_id, override)})
        self.model[pair_id][column] = value

    @rule(source=SOURCES, delete_cache=st.booleans())
    def move_source(self, source, delete_cache):
        directory = self.source_directories[source]
        self.source_directories[source] = directory.rename(f"{directory}x")
        if delete_cache:
            shutil.rmtree(self.output_directory / ".udcsit")
        assert build(self.get_added_directories(), self.output_directory).shards_written == 0

    @rule(source=SOURCES)
    def reuse_file_name(self, source):
        pair_id = IDS_BY_SOURCE[source][-1]
        state = self.model[pair_id]
        state["seed"] += 10
        make_source(self.source_directories[source], {pair_id: make_pair(state["seed"], SIZE)})
        is_stored = source in self.added_sources and not state["drop"]
        if is_stored:
            with pytest.raises(UdcsitError, match="would replace the pixels of 1 pair"):
                build([self.output_directory, self.source_directories[source]], self.output_directory)
            state["shift"] = None
        build(self.get_added_directories(), self.output_directory, replace=is_stored)

    @rule()
    def merge_copy_with_other_crop(self):
        copy_directory = self.root / "copy"
        if not copy_directory.exists():
            make_source(self.root / "pair 1", [1], SIZE)
            build(self.root / "pair 1", copy_directory, align="none", crop=(24, 24))
        sources = [self.output_directory, copy_directory]
        if self.model["1"]["shift"]:  # The row with an override takes precedence over the copy's row.
            build(sources, self.output_directory)
            return
        with pytest.raises(UdcsitError, match="would replace the pixels of 1 pair"):
            build(sources, self.output_directory)

    @rule(seed=st.integers(0, 1))
    def build_from_saved_dataset(self, seed):
        directory = Path(tempfile.mkdtemp(dir=self.root))
        load_dataset(self.output_directory).shuffle(seed=seed, keep_in_memory=True).save_to_disk(directory / "saved")
        copy_directory = build(directory / "saved", directory / "copy").output
        assert read_rows(load_dataset, copy_directory) == self.get_expected_rows()
        assert read_credits(copy_directory) == self.get_expected_credits()

    @precondition(lambda self: len(self.added_sources) > 1)
    @rule()
    def omit_source(self):
        with pytest.raises(UdcsitError, match="would remove"):
            build(self.get_added_directories()[1:], self.output_directory)

    @rule(pair_id=PAIR_IDS, override=OVERRIDES, failure_step=st.integers(0, 70))
    def kill_build(self, pair_id, override, failure_step):
        if not is_override_allowed(pair_id, override):
            return
        old_rows = self.get_expected_rows()
        column, value = override
        self.model[pair_id][column] = value
        new_rows = self.get_expected_rows()

        sources = self.get_added_directories()
        options = {"annotations": self.write_override_file(pair_id, override)}
        process = multiprocessing.get_context("forkserver").Process(
            target=run_failing_build, args=(failure_step, "kill", None, sources, self.output_directory), kwargs=options
        )
        process.start()
        process.join(120)
        assert process.exitcode in (0, -signal.SIGKILL)

        rows = read_rows(load_dataset, self.output_directory)
        assert rows == read_rows(datasets.load_from_disk, self.output_directory)
        assert rows in (old_rows, new_rows)
        build(sources, self.output_directory, **options)

    @invariant()
    def assert_dataset_matches_model(self):
        assert read_rows(load_dataset, self.output_directory) == self.get_expected_rows()
        assert read_credits(self.output_directory) == self.get_expected_credits()


TestBuildHistory = BuildHistoryMachine.TestCase
TestBuildHistory.settings = settings(max_examples=12, stateful_step_count=15)
