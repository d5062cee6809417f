import json
import shutil

import pytest
from bs4 import BeautifulSoup

from tests.cli.commands import btprep
from tests.helpers import BARS, SMALL_CONFIG

FILE = "<b>bars & more.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    BARS.to_csv(folder / FILE)
    (folder / "small.toml").write_text(SMALL_CONFIG)
    options = "--config", folder / "small.toml", "--steps", 320, "--validation", 0.1, "--out", folder / "run"
    assert btprep("train", folder / FILE, *options).status == 0
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy to spoil, as `run` in the current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained / "run", tmp_path / "run")


def text_of(path):
    return BeautifulSoup(path.read_bytes(), "html.parser").body.text


def test_it_reports_on_the_held_out_bars_and_ends_with_the_verdict(run):
    status, printed, _ = btprep("report", "run")
    shown = text_of(run / "report.html")
    assert (status, printed.startswith("Backtest: 240 bars")) == (0, True)
    assert all(words in shown for words in (printed.splitlines()[-1], FILE, "Reward", "validation bars"))
    assert "trained on" not in printed


def test_it_says_when_the_bars_were_trained_on(run):
    status, printed, _ = btprep("report", "run", "--start", BARS.index[720].isoformat(), "--out", "page.html", "--json")
    found = json.loads(printed)
    assert (status, found["report"], found["bars"], found["verdict"]["trained_on"]) == (0, "page.html", 480, 0.5)
    assert "50.0% of these bars were trained on" in text_of(run.parent / "page.html")


def change(run, key, value):
    job = json.loads((run / "job.json").read_text())
    (job if key in job else job["config"])[key] = value
    (run / "job.json").write_text(json.dumps(job))


@pytest.mark.parametrize(
    ("spoil", "arguments", "words"),
    [
        (lambda run: (run / "job.json").unlink(), [], "saved from Python, so it does not know its bars. Name the"),
        (lambda run: change(run, "files", ["gone.csv"]), [], "Cannot read the run's own bars"),
        (lambda run: change(run, "fingerprint", "0"), [], "price files have changed"),
        (lambda run: change(run, "test", 0), [], "held out no bars"),
        (lambda run: change(run, "files", []), ["--start", "2020-01-02"], "no price files for --start"),
        (lambda run: None, ["--out", "run/agent.keras"], "would overwrite run/agent.keras"),
        (lambda run: None, ["--out", "run"], "would overwrite run,"),
    ],
)
def test_a_mistake_gets_one_clear_message_and_no_page(run, spoil, arguments, words):
    spoil(run)
    status, _, said = btprep("report", "run", *arguments)
    assert (status, words in said) == (2, True), said
    assert not list(run.parent.rglob("*.html"))
