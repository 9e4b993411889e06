"""Runs every code block of the README, CONTRIBUTING.md and docs/.

A page is one test: its blocks run in order, in one new process, in a new directory.

- The directory has the files of `fixtures.py`, such as model.onnx. The names in `preamble.py`, such as `np`, `x` and
  `session`, are already defined. A page makes whatever else it needs.
- A `python` block runs in full. One whose first line is a comment that only names a file, such as `# my_ops.py`, is
  saved under that name instead, for a later command or import to use.
- Each command of an `sh` block runs, and must succeed unless its comment says otherwise: `# exits with 1`.
  In a `console` block the commands are the lines after `$ `.
- Commands that install are the only ones left out: `pip install` is skipped, and `make` is only asked whether it
  has the target.
- Output, and whatever else is not a program, goes in a `text`, `json` or `toml` block.

To run one page: `pytest tests/docs -k usage`. A traceback gives the page's own line numbers.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.docs import fixtures

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
DATA_LANGUAGES = {"text", "json", "toml"}


def parse_commands(block, language):
    """Yield each command of `block` with its line offset. A backslash continues a command."""
    prompt = r"\$ " if language == "console" else ""
    for match in re.finditer(rf"^{prompt}([^#\s](?:.*\\\n)*.*)", block, re.MULTILINE):
        yield block.count("\n", 0, match.start()), match[1]


def to_python_statement(command):
    if command.startswith("pip install "):
        return ""
    if command.startswith("make "):
        command = f"make --dry-run --directory '{ROOT}' {command.removeprefix('make ')}"
    status = re.search(r"#.*exits with (\d+)", command)
    return f"_run_command({command!r}, {status[1] if status else 0})"


def to_python_script(page):
    """Return a Python script that runs the blocks of `page` at their original line numbers, or None if none run."""
    lines = [""] * (page.count("\n") + 1)
    for block in MarkdownIt().parse(page):
        if block.type != "fence" or block.info in DATA_LANGUAGES:
            continue
        start = block.map[0] + 1
        if block.info in ("sh", "console"):
            for offset, command in parse_commands(block.content, block.info):
                lines[start + offset] = to_python_statement(command)
        elif block.info != "python":
            pytest.fail(f"line {start} begins a block in the language {block.info!r}, which nothing runs")
        elif file := re.match(r"# (\w+\.py)\n", block.content):
            assert page.count(file[1].removesuffix(".py")) > 1, f"nothing uses {file[1]}"
            lines[start] = f"_save_file({file[1]!r}, {block.content!r})"
        else:
            lines[start : start + block.content.count("\n")] = block.content.splitlines()
    return "\n".join(["from preamble import *", *lines[1:]]) if any(lines) else None


def run_page(page, files, directory):
    shutil.copytree(files, directory, symlinks=True, dirs_exist_ok=True)
    (directory / "page.py").write_text(to_python_script(page), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"cwd": directory, "env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL, "timeout": 600}
    return subprocess.run([sys.executable, "page.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **settings)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fixtures")
    fixtures.write_files(directory)
    shutil.copy(Path(__file__).with_name("preamble.py"), directory)
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text(encoding="utf-8")], ids=lambda page: page.stem
)
def test_page_code_blocks_run_without_error(page, files, tmp_path):
    text = page.read_text(encoding="utf-8")
    if to_python_script(text) is not None:
        result = run_page(text, files, tmp_path)
        assert result.returncode == 0, result.stdout.decode()[-4000:]


def test_run_page_reports_line_of_failing_command(files, tmp_path):
    page = (
        "# Title\n\n```python\nn = 1\n```\n\n```sh\npip install nothing\nfalse  # exits with 1\ntest \\\n  -d x\n```\n"
    )
    result = run_page(page, files, tmp_path)
    assert result.returncode == 1
    assert b'page.py", line 10' in result.stdout


def test_to_python_script_rejects_block_without_language():
    with pytest.raises(pytest.fail.Exception, match="line 3"):
        to_python_script("# Title\n\n```\nkernelrt run\n```\n")
