"""The manual's examples run, and its links resolve."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from _lowtide_command import _create_parser, main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def test_commands(tmp_path, capsys):
    lines = [
        line for page in PAGES for line in re.findall(r"^lowtide (?:plan|bench) .*", page.read_text("utf-8"), re.M)
    ]
    assert {_create_parser().parse_args(shlex.split(line, comments=True)[1:]).command for line in lines} == {
        "plan",
        "bench",
    }
    (tmp_path / "mine.py").write_text(extract_examples(ROOT / "docs/cli.md"))
    assert main(["plan", f"{tmp_path}/mine.py:build", "--budget", "100MiB", "--device", "cpu", "--no-search"]) == 0
    assert "it fits in 100.0 MiB with lowtide" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", "What fills the peak"),
        ("docs/api.md", "bit-identical"),
        ("docs/migration.md", "OffloadActivations copied"),
        ("docs/report.md", "the same plan: True"),
        ("docs/streaming.md", "lowtide on"),
        ("docs/tiling.md", "tiled, "),
        ("docs/tour.md", "cannot fit a budget of 10.0 MiB"),
    ],
)
def test_example(page, expected, tmp_path):
    code = extract_examples(ROOT / page)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert expected in process.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
