"""A year of a troubled feed, and the manual's weekly routine, both with kills."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.cli.commands import btprep
from tests.helpers import ROUND, SMALL_CONFIG
from tests.live.feeds import HOURLY, RULE, hourly, scaled
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

ZONE, HISTORY, WINDOW = "America/New_York", 400, 4
FILES = Path("state"), Path("journal")
COMMAND = f"predict run download.csv --timezone {ZONE} --state state --skip-seen --journal journal".split()


class Feed:
    """A vendor of a year of hourly bars, on New York's clock."""

    def __init__(self, rng):
        self.rng, self.bars = rng, hourly(HISTORY + 365 * 24, start="2022-12-15")
        self.holes = {start: rng.integers(1, 5) for start in rng.choice(range(600, len(self.bars) - 99, 50), 12, False)}
        self.lost = [at for start, count in self.holes.items() for at in range(start, start + count)]
        self.split_at, self.mistakes = len(self.bars) // 2, []

    def write(self, now):
        """The download at 20 minutes into the bar in row `now`. The last closed bar may be wrong, until the next."""
        bars = self.bars[: now + 1].copy()
        wrong = [now, now - 1] if self.rng.random() < 0.2 and now - 1 not in self.lost else [now]
        for at in wrong:
            bars.iloc[at, 3] = bars.iloc[at, :4].mean() * (1 + 1e-4)
        self.mistakes += wrong[1:]
        bars = scaled(bars, 0.5 if now > self.split_at else 1).drop(self.bars.index[self.lost], errors="ignore")
        bars[-self.rng.integers(130, 200) :].tz_convert(ZONE).tz_localize(None).to_csv("download.csv")
        os.utime("download.csv", (0, self.bars.index[now].timestamp() + 1200))


def killed_in_process(arguments, rng, monkeypatch):
    """What a kill would have left, just before or after a random step, save or print: the files and the output."""
    moments = []

    def note():
        moments.append(([x.read_bytes() if x.exists() else None for x in FILES], sys.stdout.getvalue()))

    def watched(function, share):
        def call(*arguments, **options):
            if chosen := rng.random() < share:
                note()
            result = function(*arguments, **options)
            if chosen:
                note()
            return result

        return call

    with monkeypatch.context() as patch:
        patch.setattr(bp.Trader, "step", watched(bp.Trader.step, 0.1))
        patch.setattr(Path, "replace", watched(Path.replace, 1))
        patch.setattr(sys.modules["btprep.cli.predict"], "print", watched(print, 0.1), raising=False)
        _, printed, said = btprep(*arguments)
    if moments:
        contents, printed = moments[rng.integers(len(moments))]
        for file, content in zip(FILES, contents, strict=True):
            file.write_bytes(content) if content else file.unlink(missing_ok=True)
    return printed, said


def really_killed(arguments):
    command = [sys.executable, "-m", "btprep", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        first = child.stdout.readline()
        child.kill()
        return (first + child.stdout.read()).rpartition("\n")[0], child.stderr.read()


def test_a_year_of_a_troubled_feed_gives_the_decisions_of_a_clean_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feed = Feed(rng := np.random.default_rng(0))
    bars = feed.bars
    (agent := bp.Agent(bp.Rule(RULE), bp.Market(ruin=0)).fit(bars[:HISTORY])).save("run")
    monkeypatch.setattr("btprep.agent.load", lambda *_: agent)
    bars[:HISTORY].to_csv("history.csv")
    assert btprep("predict", "run", "--history", "history.csv", "--state", "state", "--journal", "journal").status == 0

    changes = np.flatnonzero(np.diff(bars.index.tz_convert(ZONE).hour) % 24 != 1)
    assert len(changes) == 2
    nows = np.unique([*(HISTORY + np.cumsum(rng.integers(1, 110, 300))), *(changes[:, None] + range(-1, 4)).flat])
    lines, told, refusals = [], "", []
    for count, now in enumerate([*nows[nows < len(bars) - 1], len(bars) - 1]):
        feed.write(now)
        advice = []
        while True:
            if count % 80 == 40 and not advice:
                printed, said = really_killed(COMMAND)
                lines, told = lines + printed.splitlines(), told + said
            while rng.random() < 0.25:
                printed, said = killed_in_process([*COMMAND, *advice], rng, monkeypatch)
                lines, told = lines + printed.splitlines(), told + said
            status, printed, said = btprep(*COMMAND, *advice)
            lines, told = lines + printed.splitlines(), told + said
            refusals += [said] if status else []
            if advice or not (status and "--restate" in said):
                break
            advice = ["--restate", "download.csv"]

    # A download that begins or ends within the repeated hour cannot show which of the two it has. The next one can.
    assert ["0.5 times" in x for x in refusals if "change of the clocks" not in x] == [True]
    answers = pd.DataFrame(map(json.loads, dict.fromkeys(lines)))
    assert len(lines) > len(answers), "no kill came while it printed"
    answers = answers.set_index(pd.to_datetime(answers.pop("time")))
    assert answers.index.tolist() == bars[HISTORY:-1].drop(bars.index[feed.lost]).index.tolist()  # each once

    troubled = [at + later for at in feed.lost + feed.mistakes for later in range(WINDOW)]
    same = answers.index.intersection(bars.index[~np.isin(range(len(bars)), troubled)])
    assert len(same) > 0.97 * len(answers)
    assert answers.target[same].tolist() == agent.backtest(bars).frame.target[same].tolist()
    assert answers.equity.pct_change().abs().max() < 0.05  # the split cost nothing

    holes = set(re.findall(r"The bar at (\S+) comes after .* with (\d) bars? missing", told))
    assert holes == {(bars.index[start + count].isoformat(), str(count)) for start, count in feed.holes.items()}
    revised = set(re.findall(r"other values: the close at (\S+)", told))
    assert len(revised) > 20
    assert revised <= {bars.index[at].isoformat() for at in feed.mistakes}
    replay = json.loads(btprep("replay", "run", "journal", "--json").printed)
    assert (replay["bars"], replay["divergences"]) == (len(answers), [])


def test_the_weekly_routine_can_be_killed_in_any_step_and_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weekly.sh").write_text(*blocks("docs/live.md", "sh"))
    Path("small.toml").write_text(SMALL_CONFIG)
    Path("bars").mkdir()
    HOURLY[:432].to_csv("bars/2023-01-13.csv")
    HOURLY[400:].to_csv("download.csv")
    assert btprep("train", "bars", "--config", "small.toml", "--steps", ROUND, "--out", "runs/first").status == 0
    Path("current").write_text("runs/first\n")
    before = json.loads(btprep("predict", "runs/first", "bars", "--state", "account.state").printed.splitlines()[-1])

    # The command notes each start, so that the script can be killed within a step.
    Path("btprep").write_text(f'#!/bin/sh\necho "$1" >> started\nexec "{sys.executable}" -m btprep "$@"\n')
    Path("btprep").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "STEPS": str(3 * ROUND)}
    new, lines = Path("runs/2023-01-20"), []

    def weekly(until=lambda: False):
        Path("started").write_text("")
        command = ["sh", "weekly.sh", "download.csv", new.name]
        with Path("out").open("w") as out, subprocess.Popen(command, stdout=out, env=env, process_group=0) as script:
            while script.poll() is None:
                if until():
                    os.killpg(script.pid, signal.SIGKILL)
                    script.wait()
                time.sleep(0.01)
        lines.extend(Path("out").read_text().splitlines())
        return script.returncode

    assert weekly(until=(new / "agent.keras").exists) == -signal.SIGKILL
    assert weekly(until=lambda: "backtest" in Path("started").read_text()) == -signal.SIGKILL
    assert weekly(until=Path("journal.jsonl").exists) == -signal.SIGKILL
    assert (weekly(), weekly(), Path("started").read_text()) == (0, 0, "predict\n")

    assert (bp.load(new).steps, Path("current").read_text()) == (3 * ROUND, f"{new}\n")
    comparison = (new / "comparison.txt").read_text()
    assert ("last" in comparison, "fair" in comparison, "trained on" in comparison) == (True, False, False)
    answers = list(map(json.loads, lines))
    assert [x["time"] for x in answers] == [x.isoformat() for x in HOURLY.index[432:]]
    assert answers[0]["held"] == before["wanted"] != 0
    assert None not in [x["target"] for x in answers]
