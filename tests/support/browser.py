"""Headless Chromium, driven by Playwright."""

import os
import shutil
import tempfile
from contextlib import closing, contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DESKTOP = {"width": 1360, "height": 900}
PHONE = {"width": 375, "height": 740}
_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@contextmanager
def open_browser():
    """With a fresh profile, a touch screen and no network. Chromium's sandbox does not work as root."""
    from playwright.sync_api import sync_playwright  # here, since vLLM's environment collects these tests without it

    with sync_playwright() as playwright, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=CHROMIUM,
            headless=True,
            args=[*_FLAGS.split(), "--disable-sync"],
            chromium_sandbox=os.geteuid() != 0,
            viewport=DESKTOP,
            has_touch=True,
            offline=True,
        )
        with closing(browser):
            yield browser
