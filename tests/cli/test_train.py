import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep._runtime.locks import one_writer
from tests.cli.commands import btprep
from tests.helpers import BARS, ROUND, SMALL_CONFIG, weights_of

TRAIN = ["train", "bars.csv", "--config", "small.toml"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    BARS.to_csv(folder / "bars.csv")
    BARS[:30].to_csv(folder / "few.csv")
    BARS.assign(low=BARS.low.mask(np.arange(len(BARS)) == 7, 0)).to_csv(folder / "zero.csv")
    (folder / "small.toml").write_text(SMALL_CONFIG)
    (folder / "typo.toml").write_text("[market]\nfees = 0")
    (folder / "feature.toml").write_text("[policy]\nfeatures = ['smaa(close, 3)']")
    (folder / "huge.toml").write_text("[workers]\nenvs = 10_000_000_000")
    (folder / "wild.toml").write_text(SMALL_CONFIG.replace("start = 0.01", "start = 1e36"))
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def trained(folder):
    with chdir(folder):
        return json.loads(btprep(*TRAIN, "--steps", 640, "--out", "run", "--json").printed)


def test_training_reports_the_held_out_fifth(trained, folder):
    assert (trained["run"], trained["steps"], trained["test"]["bars"]) == ("run", 640, 240)
    assert list((folder / "run" / "logs").glob("events.*"))


def test_an_untrained_agent_that_keeps_one_position_gets_advice():
    assert "--resume --out 'no steps' --steps 300000" in btprep(*TRAIN, "--steps", 0, "--out", "no steps")[2]


@pytest.mark.parametrize("engine", ["simulator", "backtrader"])
def test_a_backtest_from_the_split_repeats_the_held_out_result(trained, folder, engine):
    held_out = trained["test"]
    options = ["--start", held_out["start"], "--engine", engine, "--csv", "out.csv", "--json"]
    status, printed, _ = btprep("backtest", "run", "bars.csv", *options)
    assert (status, json.loads(printed)) == (0, held_out | {"total_return": pytest.approx(held_out["total_return"])})
    table = pd.read_csv(folder / "out.csv")
    assert (list(table), table.time[0], len(table)) == (["time", "target", "equity"], "2020-01-01T16:00:00", 240)
    assert table.equity.iloc[-1] / table.equity[0] - 1 == pytest.approx(held_out["total_return"])


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_stop_saves_a_run_that_resumes_to_the_weights_of_an_unbroken_one(folder, stop, exit_status):
    stopped, unbroken = f"stopped-{stop}", f"unbroken-{stop}"
    total = 1000 * ROUND
    command = [sys.executable, "-m", "btprep", *TRAIN, "--steps", str(total), "--out", stopped]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr.readline().startswith("Training on 960 bars")  # and nothing from TensorFlow
        assert "steps/s" in child.stderr.readline()
        child.send_signal(stop)
        time.sleep(0.02)
        child.send_signal(stop)  # this one lands in the save
        *progress, last = child.stderr.readlines()
    assert (child.returncode, "--resume" in last) == (exit_status, True)
    assert all("steps/s" in line for line in progress)
    stopped_at = bp.load(folder / stopped).steps
    assert 0 < stopped_at < total

    status, printed, _ = btprep("train", "--resume", "--out", stopped, "--steps", stopped_at + 5 * ROUND)
    assert (status, "buy and hold" in printed) == (0, True)
    btprep(*TRAIN, "--steps", stopped_at + 5 * ROUND, "--out", unbroken)
    np.testing.assert_array_equal(*(weights_of(bp.load(folder / name)) for name in (stopped, unbroken)))


def test_resuming_a_finished_run_with_the_same_command_trains_no_more(trained):
    _, printed, _ = btprep(*TRAIN, "--steps", 640, "--out", "run", "--json", "--resume")
    assert json.loads(printed) == trained


def test_the_verdict_counts_the_trials_that_it_is_told_of():
    printed = btprep("train", "bars.csv", "--rule", "sign(diff(close))", "--trials", 20, "--out", "n", "--json").printed
    assert json.loads(printed)["test"]["verdict"]["trials"] == 20


def test_a_job_of_format_1_resumes(folder):
    run = shutil.copytree(Path(__file__).parents[1] / "samples" / "run-1", folder / "old")
    status, printed, _ = btprep("train", run / "bars.csv", "--resume", "--out", run, "--json")
    assert (status, json.loads(printed)["steps"]) == (0, 640)


def test_from_starts_a_new_run_with_anothers_weights(trained, folder):
    _, printed, _ = btprep("train", "bars.csv", "--from", "run", "--steps", 0, "--test", 0, "--out", "heir", "--json")
    report = json.loads(printed)
    assert report.pop("training")["bars"] > 1000  # which the weights that it inherits have learnt from
    assert report == {"run": "heir", "steps": 0, "steps_per_second": None, "test": None}
    np.testing.assert_array_equal(*(weights_of(bp.load(folder / name)) for name in ("run", "heir")))


@pytest.mark.slow
def test_a_loss_that_stops_being_finite_leaves_a_usable_run(folder):
    status, _, said = btprep("train", "bars.csv", "--config", "wild.toml", "--out", "wild")
    assert (status, "stopped being finite" in said) == (2, True)
    assert np.isfinite(weights_of(bp.load(folder / "wild"))).all()


def test_a_second_command_on_one_folder_is_refused(folder):
    with one_writer(folder / "busy", "test"):
        status, _, said = btprep(*TRAIN, "--out", "busy")
        assert (status, said.startswith("error: Another btprep train is writing to busy")) == (2, True)
        with pytest.raises(bp.RunError, match="Another sweep"):
            bp.sweep(BARS, "small.toml", out="busy", folds=2)
    assert not (folder / "busy").exists()


def test_init_writes_what_it_would_print(folder):
    assert btprep("init", "fresh.toml")[0] == 0
    assert "[market]" in btprep("init")[1] == (folder / "fresh.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.csv", "absent.csv"),
        ("train few.csv", "bars"),
        ("train zero.csv", "line 9"),
        ("train bars.csv --config absent.toml", "absent.toml"),
        ("train bars.csv --config typo.toml", "Did you mean 'fee'"),
        ("train bars.csv --config feature.toml", "Did you mean 'sma'"),
        ("train bars.csv --config huge.toml", "GB of memory"),
        ("train bars.csv --steps -5", "steps = -5"),
        ("train bars.csv --validation 2030", "validation=2030 leaves no bars"),
        ("train bars.csv --out run", "already holds a run"),
        ("train bars.csv --config small.toml --out bars.csv", "Cannot write"),
        ("train --resume", "needs --out"),
        ("train --resume --out absent", "no run in"),
        ("train --resume --out run --seed 4", "seed = 0"),
        ("train --resume --out run --test 0.5", "not the bars"),
        ("train --from absent", "no run in"),
        ("backtest absent bars.csv", "no run in"),
        ("backtest run few.csv", "need 32 bars"),
        ("backtest run bars.csv --start 2030-01-01", "2030"),
        ("backtest run bars.csv --csv bars.csv", "overwrite"),
        ("backtest run ba*.csv --csv bars.csv", "overwrite"),
        ("init small.toml", "already exists"),
    ],
)
def test_a_mistake_exits_with_one_message_and_touches_no_file(trained, folder, arguments, message):
    def files():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before = files()
    status, printed, said = btprep(*arguments.split())
    assert (status, printed, said.count("error: ")) == (2, "", 1)
    assert message in said.splitlines()[-1]
    assert files() == before


def test_a_class_from_the_users_file_is_used_and_must_be_passed_again_to_load(folder):
    (folder / "own.py").write_text(
        "import keras\nclass Last(keras.layers.Layer):\n    def call(self, x): return x[:, -1]"
    )
    (folder / "own.toml").write_text(SMALL_CONFIG.replace("{ window = 5, filters = 4 }", "'Last'\nwindow = 2"))
    options = ["--config", "own.toml", "--steps", 0, "--test", 0, "--out", "own"]
    assert btprep("train", "bars.csv", *options, "--code", "own.py")[0] == 0
    status, _, said = btprep("backtest", "own", "bars.csv")
    assert (status, "'Last'" in said, "--code" in said) == (2, True, True)
    assert btprep("backtest", "own", "bars.csv", "--code", "own.py")[0] == 0


@pytest.mark.parametrize("command", [["inspect", "bars.csv"], ["--help"], ["--version"]])
def test_a_full_standard_output_gets_one_line(command):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "btprep", *command], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_a_closed_standard_output_is_no_error():
    done = subprocess.run(f"{shlex.quote(sys.executable)} -m btprep --version >&-", shell=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
