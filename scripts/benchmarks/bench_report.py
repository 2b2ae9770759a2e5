"""Time the report of 2,340 pairs, and interactions with it in headless Chromium.

The pairs cycle through the previews, enlarged enough for the report to include close-ups.
"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from _bench import load_previews, measure_step, time_call, write_pairs
from udcsit_builder import build

PAIR_COUNT = 2340
WAIT_FOR_PAINT_SCRIPT = "new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"


def write_source(directory):
    """Save the previews, and hard-link them until there are `PAIR_COUNT` pairs."""
    pairs = [(index, gt, lq) for index, (_, gt, lq) in enumerate(load_previews())]
    write_pairs(directory, pairs, size=(448, 384))
    for index in range(len(pairs), PAIR_COUNT):
        for role in ("GT", "input"):
            (directory / role / f"{index}.npy").hardlink_to(directory / role / f"{index % len(pairs)}.npy")
    return directory


def time_interactions(page, report_path):
    interactions = {
        "open": lambda: page.goto(report_path.as_uri()),
        "search": lambda: page.fill("#filters [name=id]", "1"),
        "drop a pair": lambda: page.locator(".card [type=checkbox]").first.check(),
        "open a pair": lambda: page.locator(".card .pair").first.click(),
        "move its input": lambda: page.keyboard.press("ArrowLeft"),
    }
    for name, interaction in interactions.items():
        duration = time_call(interaction)
        duration += time_call(page.evaluate, WAIT_FOR_PAINT_SCRIPT)
        print(f"  {name:28} {duration:8.2f} s")


def main():
    with tempfile.TemporaryDirectory() as directory_name, sync_playwright() as playwright:
        directory = Path(directory_name)
        build(write_source(directory / "source"), directory / "udcsit", align="none")
        measure_step("report", "udcsit report", directory)
        report_path = directory / "report.html"
        print(f"  {report_path.stat().st_size / 1e6:.0f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        time_interactions(browser.new_page(), report_path)


if __name__ == "__main__":
    main()
