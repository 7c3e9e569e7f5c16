"""Runs every python block of the README and the docs, and every script in examples/."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(?P<indent> *)```python\n(?P<code>.*?)^(?P=indent)```", re.M | re.S)
LINK = re.compile(r"\]\((?!\w+:|#)([^)#\s]+)")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SCRIPTS = sorted(ROOT.glob("examples/*.py"))


def get_relative_path(path):
    return path.relative_to(ROOT).as_posix()


def extract_code(text):
    """A page's blocks as one script, in which each line keeps its number."""
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        first_line = text.count("\n", 0, block.start("code"))
        for line_index, line in enumerate(block["code"].splitlines(), first_line):
            lines[line_index] = line.removeprefix(block["indent"])
    return "\n".join(lines)


def run_script(script, directory):
    shutil.copytree(ROOT / "examples", directory / "examples")
    return subprocess.run(
        [sys.executable, script], cwd=directory, capture_output=True, text=True, timeout=1200
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=get_relative_path
)
def test_page_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(extract_code(page.read_text("utf-8")), "utf-8")
    result = run_script("page.py", tmp_path)
    assert result.returncode == 0, result.stderr.replace(str(tmp_path / "page.py"), str(page))


@pytest.mark.parametrize("script", SCRIPTS, ids=get_relative_path)
def test_example_runs_and_prints(script, tmp_path):
    result = run_script(get_relative_path(script), tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_page_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def test_extract_code_keeps_line_numbers(tmp_path):
    text = "```python\nx = 0\n```\n```py\nnot run\n```\n- item\n  ```python\n  1 / x\n  ```\n"
    (tmp_path / "page.py").write_text(extract_code(text))
    result = run_script("page.py", tmp_path)
    assert "line 9" in result.stderr
    assert "ZeroDivisionError" in result.stderr
