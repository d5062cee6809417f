"""The manual's examples run as they are written, from a wheel that is installed outside the checkout."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import typer

import btprep as bp
from btprep.cli import app
from btprep.config import make_agent, read_config
from tests.helpers import BARS

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app).commands
MANUAL = [
    "README.md",
    *sorted(x.relative_to(ROOT).as_posix() for x in ROOT.glob("docs/**/*.md") if x.parent.name != "api"),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python") and page != "docs/data.md"])
def test_the_python_runs(page, from_wheel):
    assert from_wheel("python", "-c", "\n".join(blocks(page, "python")))


@pytest.mark.slow
def test_the_page_of_data_reads_the_files_that_it_names(from_wheel, tmp_path):
    minutes = BARS.set_axis(pd.date_range("2024-03-04", periods=len(BARS), freq="min", name="time"))
    trades = pd.DataFrame({"price": minutes["close"], "size": 2.0})
    trades.index = minutes.index[0] + (minutes.index - minutes.index[0]) / 10
    epochs = trades.index.as_unit("ms").asi8
    minutes[:600].to_csv(tmp_path / "eurusd_1.csv")
    minutes[600:].to_csv(tmp_path / "eurusd_2.csv")
    minutes.to_csv(tmp_path / "minutes.csv")
    pd.concat({"ABC": minutes, "XYZ": minutes}, names=["symbol"]).to_csv(tmp_path / "stocks.csv")
    trades.to_csv(tmp_path / "trades.csv")
    binance = trades.assign(value=2 * trades["price"], time=epochs).reset_index(drop=True)
    binance.to_csv(tmp_path / "BTCUSDT-trades.csv", header=False)
    code = [*blocks("docs/data.md", "python"), "print(*stocks, len(train), len(test))"]
    assert from_wheel("python", "-c", "\n".join(code)).split() == ["ABC", "XYZ", "96", "24"]


@pytest.mark.parametrize("text", [text for page in MANUAL for text in blocks(page, "toml")])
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
def test_the_commands_run(from_wheel, tmp_path):
    bars = bp.synthetic.shared(6_600, assets=2).bars["s1"]  # daily, from 2000 to 2025
    for name, own in {"prices": bars[:"2022"], "sp500": bars[:"2018"], "newer": bars["2020":]}.items():
        own.to_csv(tmp_path / f"{name}.csv")
    for page in ("commands", "data", "tutorial"):
        for line in "".join(blocks(f"docs/{page}.md", "sh")).splitlines():
            from_wheel(*shlex.split(line, comments=True))
    assert (tmp_path / "runs" / "a" / "report.html").exists()
    assert "baseline_slow_equity" in (tmp_path / "decisions.csv").read_text()


@pytest.mark.slow
def test_the_live_commands_run(from_wheel, tmp_path):
    """Each download has five bars more than the last. A feed's lines come on standard input."""
    bp.Agent(bp.Rule("sign(diff(close))")).fit(BARS).save(tmp_path / "runs" / "a")
    BARS[:50].to_csv(tmp_path / "bars.csv")
    lines = re.findall(r"^\$ (my-feed \| )?(btprep .*)", (ROOT / "docs" / "live.md").read_text(), re.MULTILINE)
    assert len(lines) == 5
    for count, (feed, line) in enumerate(lines):
        BARS[: 50 + 5 * count].to_csv(tmp_path / "download.csv")
        printed = from_wheel(*shlex.split(line), input=BARS[50:55].to_csv() if feed else "")
        assert "predict" not in line or '"order"' in printed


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
