"""End-to-end tests of the report page in Chromium, from a click to the changed dataset."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.dng import write_dng
from support.pairs import generate_scene, make_annotation_row, make_pair, make_source, read_stored_columns, write_lines
from support.report_page import (
    download_overrides,
    get_card_ids,
    is_unobscured,
    measure_displayed_shift,
    open_viewer,
    press_keys,
    take_screenshot,
)
from udcsit_builder import build, simulate
from udcsit_builder.cli import main
from udcsit_builder.commands.demo import build_demo
from udcsit_datasets import load_dataset
from udcsit_datasets.io.revisions import locate_revision

ID_WITH_MARKUP = '=<img src=x onerror="document.title=1"><!--<script>, 1'
SIZE = (160, 130)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def page(browser):
    """A blank page. The test fails if a script raises an error or the page makes a network request."""
    errors = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            errors.append(request.url)

    new_page = browser.new_page(viewport={"width": 1400, "height": 900})
    new_page.on("pageerror", errors.append)
    new_page.on("request", record_network_request)
    yield new_page
    new_page.close()
    assert not errors


@pytest.fixture
def open_report(page, run_udcsit):
    """A function that writes the report of a dataset and loads it in `page`."""

    def write_and_load_report(dataset):
        status, _ = run_udcsit("report", dataset)
        assert status == 0
        page.goto("about:blank")
        page.goto(Path("report.html").resolve().as_uri())

    return write_and_load_report


@pytest.fixture
def apply_decisions(page, run_udcsit):
    """A function that downloads the override file of `page`, and runs the commands that the page shows."""

    def download_and_run_commands():
        download_overrides(page)
        for command in page.inner_text("#command").split(" && "):
            status, _ = run_udcsit(*shlex.split(command)[1:])
            assert status == 0

    return download_and_run_commands


@pytest.fixture
def source_pairs(tmp_path, monkeypatch):
    """Three pairs in `source`. Pair 3 is shifted by 30 px, which exceeds the default `max_shift`."""
    monkeypatch.chdir(tmp_path)
    # The plots take most of the time of a small report.
    monkeypatch.setattr("udcsit_builder.commands.report.render_plots", lambda cards: {})
    shifts = {1: (2, 1), 2: (2, 1), 3: (0, 30)}
    return make_source(Path("source"), {str(seed): make_pair(seed, SIZE, shift) for seed, shift in shifts.items()})


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    """A dataset of 131 pairs. Pair 33 has a wrong shift override, and scenes a and b each span two splits."""
    directory = tmp_path_factory.mktemp("large")
    numbered_pairs = {str(number): make_pair(number, SIZE, (2, 1)) for number in range(1, 131)}
    make_source(directory / "source", numbered_pairs, make_annotation=make_annotation_row)
    make_source(directory / "source", {"Hall": make_pair(200, SIZE, (2, 1))})
    rows = ["33,5,5,", "2,,,a", "9,,,b", "41,,,a", "47,,,b", "5,,,c"]
    override_file = write_lines(directory / "overrides.csv", "id,dy,dx,scene", *rows)
    return build(directory / "source", directory / "out", overrides=override_file).output


@pytest.fixture(scope="module")
def large_report(large_dataset):
    """The path of the report of `large_dataset`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(large_dataset.parent)
        patch.setattr(sys, "argv", ["udcsit", "report", str(large_dataset)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert exit_info.value.code == 0
    return large_dataset.parent / "report.html"


@pytest.fixture
def large_page(page, large_report):
    """`page` with `large_report` loaded."""
    page.goto(large_report.as_uri())
    return page


def test_labels_and_drops_are_applied_and_a_drop_can_be_undone(page, open_report, apply_decisions):
    pairs = {pair_id: make_pair(seed, SIZE, (2, 1)) for seed, pair_id in enumerate(["1", "2", "3", ID_WITH_MARKUP])}
    make_source(Path("my captures"), pairs)
    build("my captures", "dataset")
    open_report("dataset")
    assert not page.is_visible("#decisions")
    page.get_by_label("Drop train/2").check()
    page.locator(".card", has_text="onerror").locator("summary").click()
    page.get_by_label(f"Streak of train/{ID_WITH_MARKUP}").select_option("yes")
    page.get_by_label(f"Time of day of train/{ID_WITH_MARKUP}").select_option(label="No distinction")
    page.reload()
    assert page.get_by_label("Drop train/2").is_checked()
    assert page.inner_text("#decided") == "Decisions on 2 pairs"
    apply_decisions()
    assert read_stored_columns("dataset", "streak", "time_of_day") == {
        "train/1": (None, None),
        "train/3": (None, None),
        f"train/{ID_WITH_MARKUP}": (True, 0),
    }

    open_report("dataset")
    dropped_card = page.locator(".card").first
    assert get_card_ids(page)[0] == "2"
    assert dropped_card.locator("img").count() == 2
    assert "untick Drop" in dropped_card.inner_text()
    page.get_by_label("Drop train/2").uncheck()
    apply_decisions()
    assert len(read_stored_columns("dataset", "id")) == 4
    assert page.title().startswith("Review")


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_arrow_keys_align_a_pair_in_screen_coordinates(page, open_report, apply_decisions, orientation):
    mosaic = np.kron(generate_scene(1, (520, 500))[0], np.ones((2, 2)))
    write_dng(Path("raws/GT/1.dng"), mosaic[20:-20, 20:-20] + 64, orientation=orientation)
    write_dng(Path("raws/input/1.dng"), 0.6 * mosaic[14:-26, 30:-10] + 90, orientation=orientation)
    build("raws", "dataset", overrides=write_lines(Path("overrides.csv"), "id,dy,dx", "1,4,-8"))
    open_report("dataset")
    open_viewer(page, "train/1")
    down, right = measure_displayed_shift(page)
    assert sorted([abs(down), abs(right)]) == [1, 3]
    assert "override (4, -8)" in page.inner_text("#shifts")
    direction = "right" if right > 0 else "left"
    assert f"{abs(right):.1f} px {direction} of" in page.inner_text("#shifts")

    page.get_by_text("Close", exact=True).focus()
    for key, press_count in (("ArrowLeft", right), ("ArrowRight", -right), ("ArrowUp", down), ("ArrowDown", -down)):
        for _ in range(int(press_count)):
            page.keyboard.press(key)
    assert measure_displayed_shift(page) == [0, 0]
    page.keyboard.press("Escape")
    apply_decisions()
    applied_shift, residual = read_stored_columns("dataset", "applied_shift", "residual")["train/1"]
    assert applied_shift == [3, -5]
    assert residual < 0.2


def test_shifting_a_pair_of_an_uncropped_dataset_adds_a_crop(page, open_report, apply_decisions):
    size = (704, 640)
    gt, lq = make_pair(2, size, (0, 2))
    make_source(Path("source"), {"1": make_pair(1, size), "2": (gt, lq)})
    build("source", "dataset", align="none")
    open_report("dataset")
    page.locator(".card .pair").first.click()
    assert measure_displayed_shift(page) == [0, 2]
    assert page.locator(".close-up").count() == 3
    page.click("#measured")
    page.keyboard.press("Escape")
    assert "crops all of them" in page.inner_text("#caveats")
    apply_decisions()
    np.testing.assert_array_equal(load_dataset("dataset")["train"][1]["lq"], lq[:, 32:-32, 34:-30])


def test_excluded_pairs_show_their_own_images_and_labels_and_can_be_kept(page, open_report, apply_decisions):
    # In both splits, pair 1 fails alignment, because its frames show different scenes.
    for seed, split, gt_divisor in ((0, "training", 1), (1, "validation", 6)):
        gt, _ = make_pair(seed, SIZE)
        _, unrelated_lq = make_pair(seed + 50, SIZE)
        valid_pairs = {str(number): make_pair(seed + number, SIZE, (2, 1)) for number in (10, 20)}
        make_source(Path("source", split), {"1": (gt // gt_divisor, unrelated_lq), **valid_pairs})
    Path("source/training/input/20.npy").write_bytes(b"broken")
    lines = ["Filename,Dataset,Streak,drop", "1,training,yes,", "10,validation,,yes", "20,training,,yes"]
    build("source", "dataset", annotations=write_lines(Path("labels.csv"), *lines))
    open_report("dataset")
    page.select_option("#filters [name=state]", "dropped")
    assert [card.locator("img").count() for card in page.locator(".card").all()] == [0, 2]

    page.select_option("#filters [name=state]", "left out")
    train_card, validation_card = page.locator(".card").all()
    assert "Labels: Streak" in train_card.inner_text()
    assert "set its shift" in train_card.inner_text()
    train_brightness = take_screenshot(train_card.locator(".pair"))[30:, -60:].mean()
    validation_brightness = take_screenshot(validation_card.locator(".pair"))[30:, -60:].mean()
    assert train_brightness > 1.8 * validation_brightness

    open_viewer(page, "validation/1")
    page.click("#as-shown")
    page.keyboard.press("Escape")
    apply_decisions()
    assert list(read_stored_columns("dataset", "id")) == ["train/10", "validation/1", "validation/20"]


def test_first_60_cards_start_with_the_misaligned_pair(large_page):
    card_ids = get_card_ids(large_page)
    assert card_ids[:2] == ["33", "1"]
    assert len(card_ids) == 60
    assert "5.0 px of misalignment" in large_page.locator(".card").first.inner_text()


def test_filters_scroll_to_the_first_card_and_persist_until_cleared(large_page):
    large_page.click("#more")
    large_page.select_option("#filters [name=streak]", "yes")
    assert large_page.locator(".card").first.bounding_box()["y"] > 0

    large_page.select_option("#filters [name=environment]", label="Outdoor")
    large_page.goto("about:blank")
    large_page.go_back()
    assert get_card_ids(large_page) == ["20", "40", "60", "80", "100", "120"]
    assert large_page.input_value("#filters [name=streak]") == "yes"

    large_page.click("#clear")
    assert get_card_ids(large_page)[:2] == ["33", "1"]


def test_search_accepts_ids_file_names_and_paths(large_page):
    first_ids_by_query = {"3.NPY ": ["3", "33", "13"], " hall": ["Hall"], "GT/003.png": ["3"], "test/3": ["53", "63"]}
    for query, first_ids in first_ids_by_query.items():
        large_page.fill("#filters [name=id]", query)
        assert get_card_ids(large_page)[: len(first_ids)] == first_ids


def test_filters_use_the_terms_of_the_label_table(large_page):
    filter_texts = large_page.locator("#filters option, #filters label").all_text_contents()
    for row_header in large_page.locator("th[scope=row]").all_inner_texts()[:12]:
        assert any(text.startswith(row_header) for text in filter_texts), row_header


def test_scenes_that_span_splits_are_shown_side_by_side_despite_a_search(large_page):
    large_page.fill("#filters [name=id]", "test/3")
    large_page.get_by_text("Show them side by side").click()
    large_page.wait_for_selector(".scene")
    ids_by_scene = [scene.locator("strong").all_inner_texts() for scene in large_page.locator(".scene").all()]
    assert ids_by_scene == [["2", "41"], ["9", "47"]]


def test_flare_map_checkbox_overlays_only_that_map(large_page, large_dataset):
    large_page.fill("#filters [name=id]", "3")
    pair_view = large_page.locator(".card .pair").first
    image_without_overlay = take_screenshot(pair_view)
    large_page.check("[name=flare-map]")
    is_changed = np.abs(take_screenshot(pair_view) - image_without_overlay).max(axis=2) > 10
    flare_map = load_dataset(large_dataset, "annotations", split="train")[2]["flare_map"]
    expected = np.asarray(Image.fromarray(flare_map).resize(is_changed.shape[::-1], Image.BILINEAR))
    assert is_changed[expected > 200].mean() > 0.95
    assert is_changed[expected == 0].mean() < 0.01
    assert large_page.locator(".card").first.locator(".map:visible").count() == 1


def test_sliders_and_images_are_labelled(large_page):
    sliders = large_page.locator(".card [type=range]")
    aria_labels = sliders.evaluate_all("sliders => sliders.map(slider => slider.ariaLabel)")
    assert len(aria_labels) > 1
    assert len(set(aria_labels)) == len(aria_labels)
    assert large_page.locator(".card .pair").first.inner_text().split() == ["input", "GT"]


def test_blink_checkbox_animates_the_gt(large_page):
    large_page.check("[name=blink]")
    assert large_page.locator(".gt").first.evaluate("layer => layer.getAnimations().length") == 1


def test_page_fits_a_narrow_viewport(large_page):
    large_page.set_viewport_size({"width": 400, "height": 800})
    assert [plot.bounding_box()["width"] for plot in large_page.locator("#overview img").all()] == [320] * 3
    assert large_page.evaluate("document.documentElement.scrollWidth") <= 400


def test_command_applies_the_latest_download(page, open_report, apply_decisions, source_pairs):
    build("source", "dataset")
    open_report("dataset")
    page.get_by_label("Drop train/1").check()
    download_overrides(page)
    page.get_by_label("Drop train/1").uncheck()
    page.get_by_label("Drop train/2").check()
    apply_decisions()
    assert list(read_stored_columns("dataset", "id")) == ["train/1"]


def test_selecting_the_measured_shift_removes_the_override(page, open_report, apply_decisions, source_pairs):
    build("source", "dataset", warp="rigid")
    original_hashes = read_stored_columns("dataset", "pixel_hash")
    build("source", "dataset", overrides=write_lines(Path("overrides.csv"), "id,dy,dx", "1,3,1"))
    open_report("dataset")
    open_viewer(page, "train/1")
    page.click("#measured")
    page.keyboard.press("Escape")
    apply_decisions()
    assert read_stored_columns("dataset", "pixel_hash") == original_hashes
    assert not locate_revision("dataset").manifest.overrides


def test_excluded_pair_is_excluded_again_when_its_shift_is_undone(page, open_report, source_pairs):
    build("source", "dataset")
    open_report("dataset")
    open_viewer(page, "train/3")
    page.keyboard.press("ArrowDown")
    assert "will be kept" in page.inner_text("#viewer-status")
    page.keyboard.press("ArrowUp")
    assert "stays excluded" in page.inner_text("#viewer-status")
    assert not page.is_visible("#decisions")


def test_pair_kept_as_shown_stays_kept_when_a_shift_is_undone(page, open_report, apply_decisions, source_pairs):
    build("source", "dataset")
    open_report("dataset")
    open_viewer(page, "train/3")
    page.click("#as-shown")
    press_keys(page, "ArrowDown", "ArrowUp", "Escape")
    assert "will be kept" in page.locator(".card").first.inner_text()
    apply_decisions()
    assert "train/3" in read_stored_columns("dataset", "id")


def test_applied_decisions_are_restored_only_on_request(page, open_report, apply_decisions, source_pairs):
    original_revision = build("source", "dataset").manifest.revision
    open_report("dataset")
    page.get_by_label("Drop train/1").check()
    apply_decisions()
    shutil.rmtree("dataset")
    assert build("source", "dataset").manifest.revision == original_revision

    open_report("dataset")
    assert not page.get_by_label("Drop train/1").is_checked()
    page.click("#restore")
    assert page.get_by_label("Drop train/1").is_checked()


def test_downloaded_decisions_persist_in_a_new_report_of_the_same_revision(page, open_report, source_pairs):
    build("source", "dataset")
    open_report("dataset")
    page.get_by_label("Drop train/1").check()
    download_overrides(page)
    build("source", "dataset")
    open_report("dataset")
    assert page.get_by_label("Drop train/1").is_checked()


@pytest.mark.parametrize(
    ("options", "expected_shift"),
    [({}, [32, 33]), ({"align": "none"}, [32, 33]), ({"align": "none", "crop": (150, 100)}, [5, 15])],
)
def test_shift_is_clamped_to_the_frame(page, open_report, apply_decisions, source_pairs, options, expected_shift):
    """The source frames are 160×130, and their default crop is 96×64."""
    build("source", "dataset", **options)
    open_report("dataset")
    open_viewer(page, "train/1")
    press_keys(page, *["Shift+ArrowUp", "Shift+ArrowLeft"] * 4)
    assert "cannot move further" in page.inner_text("#viewer-status")
    page.keyboard.press("Escape")
    apply_decisions()
    assert read_stored_columns("dataset", "applied_shift")["train/1"] == expected_shift


def test_shift_is_clamped_to_max_shift_when_the_source_is_missing(page, open_report, source_pairs):
    build("source", "dataset")
    shutil.rmtree("source")
    open_report("dataset")
    open_viewer(page, "train/1")
    press_keys(page, *["Shift+ArrowUp"] * 4)
    assert "yours (25, 1)" in page.inner_text("#shifts")


@pytest.mark.parametrize("dataset", ["demo", "copy"])
def test_command_shifts_a_pair_of_the_demo_or_of_its_copy(page, open_report, apply_decisions, dataset):
    build_demo("demo", pair_count=2)
    if dataset == "copy":
        build("demo", "copy")
    original_lq = load_dataset(dataset)["train"][0]["lq"].copy()
    open_report(dataset)
    open_viewer(page, "train/2")
    press_keys(page, "ArrowUp", "Escape")
    apply_decisions()
    np.testing.assert_array_equal(load_dataset(dataset)["train"][0]["lq"][:, :-1], original_lq[:, 1:])


def test_pair_of_a_twin_cannot_be_shifted(page, open_report, source_pairs):
    simulate(build("source", "dataset").output, "twin")
    open_report("twin")
    open_viewer(page, "train/1")
    page.keyboard.press("ArrowUp")
    assert not page.is_visible("#decisions")
    assert "simulated" in page.inner_text("#viewer-help")


def test_command_restores_a_dropped_pair_of_a_twin(page, open_report, apply_decisions, source_pairs):
    simulate(build("source", "dataset").output, "twin")
    original_hashes = read_stored_columns("twin", "pixel_hash")
    build("twin", "twin", overrides=write_lines(Path("overrides.csv"), "id,drop", "1,yes"))
    open_report("twin")
    page.get_by_label("Drop train/1").uncheck()
    apply_decisions()
    assert read_stored_columns("twin", "pixel_hash") == original_hashes


def test_card_count_and_table_total_omit_excluded_pairs(page, open_report, source_pairs):
    build("source", "dataset")
    open_report("dataset")
    assert page.locator("tr", has_text="Total").locator("td").last.inner_text() == "2"
    assert page.inner_text("#count") == "2 of 2 pairs, plus 1 excluded"


@pytest.mark.parametrize("width", [800, 400])
def test_no_toolbar_covers_the_focused_control(page, open_report, source_pairs, width):
    open_report(build("source", "dataset").output)
    page.set_viewport_size({"width": width, "height": 500})
    checkbox = page.get_by_label("Drop train/1")
    checkbox.focus()
    checkbox.evaluate("element => element.scrollIntoView({ block: 'end' })")
    for key in ["Space", *["Tab"] * 4, *["Shift+Tab"] * 7]:
        page.keyboard.press(key)
        assert is_unobscured(page.locator(":focus"))


def test_arrow_buttons_stay_visible_in_a_narrow_viewport(page, open_report, source_pairs):
    open_report(build("source", "dataset").output)
    page.set_viewport_size({"width": 400, "height": 500})
    open_viewer(page, "train/1")
    page.evaluate("viewer.scrollTop = viewer.scrollHeight")
    assert page.evaluate("viewer.scrollTop") > 100
    assert all(map(is_unobscured, page.locator("[data-key]").all()))
