"""Helpers that operate and inspect the page of `udcsit report` through Playwright."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.registration import phase_cross_correlation

_CLOSE_UP_ZOOM = 2


def get_card_ids(page):
    return page.locator(".card strong").all_inner_texts()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def open_viewer(page, pair_name):
    page.get_by_label(f"Open {pair_name}", exact=True).click()


def download_overrides(page):
    """Save the override file as a browser does, with a suffix if its name already exists."""
    with page.expect_download() as download:
        page.click("#download")
    path = Path(download.value.suggested_filename)
    if path.exists():
        path = path.with_stem(f"{path.stem} (1)")
    download.value.save_as(path)


def is_unobscured(locator):
    """Return whether a click at the element's center would reach it, without scrolling."""
    return locator.evaluate("""element => {
      const { x, y, width, height } = element.getBoundingClientRect();
      return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def take_screenshot(locator):
    """Return the rendered element as an (H, W, 3) float array."""
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"), float)


def measure_displayed_shift(page):
    """Return [down, right] of the input relative to the GT, in frame pixels, from screenshots of the first close-up."""
    page.uncheck("#viewer-blink")
    images = []
    for slider_value in ("0", "100"):
        page.locator("#views input").first.fill(slider_value)
        screenshot = take_screenshot(page.locator("#views .pair").first)
        images.append(screenshot[40:-40, 40:-40].mean(axis=2))
    window = np.outer(*map(np.hanning, images[0].shape))
    gt, lq = ((image - image.mean()) * window for image in images)
    screen_shift, _, _ = phase_cross_correlation(gt, lq, normalization=None)
    return (-screen_shift / _CLOSE_UP_ZOOM).round().tolist()
