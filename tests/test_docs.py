"""The manual's examples run as they are written."""

import re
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
    "orders",
    "learners",
    "judging",
    "live",
    "gymnasium",
    "replay",
    "profiling",
    "sweeps",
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
    bars = BARS.assign(spread=10.0).tz_localize("UTC").shift(9, "h")
    assert make_agent(read_config(tmp_path / "config.toml")).fit(bars, 0).policy.built


def test_every_link_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
