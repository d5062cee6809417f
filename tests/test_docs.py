"""The manual's examples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from btprep.config import make_agent, read_config
from tests.helpers import BARS, run_python

ROOT = Path(__file__).parents[1]
TOPICS = (
    "training",
    "strategies",
    "assets",
    "policies",
    "market",
    "instruments",
    "portfolios",
    "orders",
    "learners",
    "walking",
    "judging",
    "live",
    "gymnasium",
    "replay",
    "profiling",
    "sweeps",
    "guides/policy",
    "guides/encoder",
)
PAGES = ["README.md", *(f"docs/{topic}.md" for topic in TOPICS)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_python_runs(page, tmp_path):
    assert run_python("\n".join(blocks(page, "python")), cwd=tmp_path)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "toml")])
def test_a_config_builds(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    bars = (BARS.assign(spread=10.0) if "spread" in text else BARS).tz_localize("UTC").shift(9, "h")
    assert make_agent(read_config(tmp_path / "config.toml")).fit(bars, 0).policy.built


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
