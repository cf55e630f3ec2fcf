"""Opens a page in Chromium."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --hide-scrollbars --window-size=1100,1600""".split()
_NOBODY = 65534


def render_page(html):
    """Returns the DOM that the browser made of `html`, and a screenshot as PNG."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("LOWTIDE_CI") else pytest.skip)("chromium is not installed")
    with tempfile.TemporaryDirectory() as directory:
        page, picture, user = Path(directory, "page.html"), Path(directory, "page.png"), {}
        page.write_text(html, "utf-8")
        if os.geteuid() == 0:  # Chromium's sandbox does not run as root
            user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            for path in (directory, page):
                os.chown(path, _NOBODY, _NOBODY)
        command = [chromium, *_FLAGS, f"--user-data-dir={directory}/profile", f"--screenshot={picture}", "--dump-dom"]
        environment = {"HOME": directory, "PATH": os.environ["PATH"]}
        process = subprocess.run(
            [*command, page.as_uri()], cwd=directory, env=environment, capture_output=True, timeout=100, **user
        )
        assert process.returncode == 0, process.stderr.decode()
        return process.stdout.decode(), picture.read_bytes()
