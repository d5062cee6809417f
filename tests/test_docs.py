"""The manual's examples run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import btprep as bp
from btprep.cli import app
from btprep.config import make_agent, read_config
from tests.helpers import BARS, run_python

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app).commands
MANUAL = [
    "README.md",
    *sorted(x.relative_to(ROOT).as_posix() for x in ROOT.glob("docs/**/*.md") if x.parent.name != "api"),
]
# The examples of data.md read the user's own files, and those of the other three have tests of their own.
PAGES = [page for page in MANUAL if Path(page).stem not in ("data", "environments", "layers", "tutorial")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_runs(page, tmp_path):
    assert run_python("\n".join(blocks(page, "python")), cwd=tmp_path)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "toml")])
def test_a_config_builds(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    bars = BARS.tz_localize("UTC").shift(9, "h")
    assert make_agent(read_config(tmp_path / "config.toml")).fit(bars, 0).policy.built


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}


@pytest.mark.parametrize("page", MANUAL)
def test_every_command_that_a_page_shows_has_its_flags(page):
    text = (ROOT / page).read_text().replace("\\\n", " ")
    for name, arguments in re.findall(rf"btprep ({'|'.join(COMMANDS)}) ([^`#\n]*)", text):
        assert set(re.findall(r"--[a-z-]+", arguments)) <= flags_of(COMMANDS[name]), f"btprep {name} {arguments}"


def test_the_page_of_commands_has_exactly_the_real_flags():
    """The flags for reading files and for live trading are on the pages of those subjects."""
    shown = set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs" / "commands.md").read_text()))
    real = {flag for name in ("train", "backtest", "report", "sweep", "profile") for flag in flags_of(COMMANDS[name])}
    assert shown - {"--help", "--version", "--logdir", "--json"} == real - flags_of(COMMANDS["inspect"])


@pytest.mark.slow
def test_the_commands_run(tmp_path):
    bars = bp.synthetic.shared(6_600, assets=2).bars["s1"]  # daily, from 2000 to 2025
    bars[:"2022"].to_csv(tmp_path / "prices.csv")
    bars["2020":].to_csv(tmp_path / "newer.csv")
    for line in blocks("docs/commands.md", "sh")[0].splitlines():
        subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], cwd=tmp_path, check=True)
    assert (tmp_path / "runs" / "a" / "report.html").exists()
    assert "baseline_slow_equity" in (tmp_path / "decisions.csv").read_text()


def test_the_tutorial_prints_what_it_shows_and_draws_its_pictures(tmp_path):
    """Training rounds differently on other processors, so only the rule's figures are held to their digits."""
    command = [sys.executable, ROOT / "docs" / "scripts" / "pictures.py", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    shown = blocks("docs/tutorial.md", "text")

    def words(text):
        return re.sub(r"[-+]?\d[\d.]*", "0", text).split()

    assert words(printed) == words("".join(shown))
    assert "".join(shown[:3]) in printed
    assert shown[-1] in printed
    kept = {picture.name for picture in (ROOT / "docs" / "pictures").iterdir()}
    assert {picture.name for picture in tmp_path.iterdir()} == kept - {"report.png"}


def test_the_guide_to_the_notebooks_lists_them_all():
    listed = re.findall(r"notebooks/(\w+\.ipynb)", (ROOT / "docs" / "guides" / "notebooks.md").read_text())
    assert sorted(listed) == sorted(notebook.name for notebook in ROOT.glob("notebooks/*.ipynb"))
