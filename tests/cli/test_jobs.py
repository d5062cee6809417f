"""A job's bars, what it may resume with, and when it saves. The agent is a fake."""

import shutil
from pathlib import Path

import pytest

import btprep as bp
from btprep.cli import jobs
from btprep.cli.jobs import Job
from btprep.config import Config

SAMPLES = Path(__file__).parents[1] / "samples"
FILES = (str(SAMPLES / "run-1" / "bars.csv"),)


def test_a_job_of_format_2_knows_its_bars_and_its_validation():
    job = Job.read(SAMPLES / "run-2").resumed(FILES, Config())
    parts = job.load_bars()
    assert job.bound_to(parts) == job
    assert list(map(len, parts[:4])) == [105, 45, 0, 150]
    assert bp.load(SAMPLES / "run-2").validation_curve.index.tolist() == [160, 192]


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [(0.2, "0.20", 0.3), ("20%", 0.2, 0), (0, "0", "1D"), ("30D", "30 days", "30h"), ("2024-03", "1 Mar 2024", "2024")],
)
def test_it_resumes_with_the_same_validation_however_that_is_written(first, same, other):
    job = Job(files=FILES, config=Config(validation=first))
    assert job.resumed((), Config(validation=same, steps=7)).config.steps == 7
    with pytest.raises(bp.ConfigError, match=f"started with validation = {first!r}"):
        job.resumed((), Config(validation=other))


def test_a_damaged_job_is_named(tmp_path):
    (shutil.copytree(SAMPLES / "run-1", tmp_path / "run") / "job.json").write_text("[")
    with pytest.raises(bp.RunError, match=r"Cannot read .*job\.json.*--from"):
        Job.read(tmp_path / "run")


class Counter:
    """It takes a step a round, and notes the steps at which it is saved."""

    def __init__(self, steps=0, error=None):
        self.steps, self.error, self.saves = steps, error, []

    def fit(self, bars, steps, validation=None, callbacks=(), logs=None):
        for _ in range(steps):
            self.steps += 1
            if self.error:
                raise self.error
            for callback in callbacks:
                callback(None)

    def save(self, folder):
        self.saves.append(self.steps)


def train(agent, folder):
    job = Job(files=FILES, config=Config(steps=4))
    job.train(agent, job.load_bars(), folder)


@pytest.mark.parametrize(("seconds", "saves"), [(3600, [2, 4]), (0, [2, 3, 4, 4])])
def test_it_trains_to_its_total_and_saves_first_last_and_now_and_then(tmp_path, monkeypatch, seconds, saves):
    monkeypatch.setattr(jobs, "CHECKPOINT_SECONDS", seconds)
    train(agent := Counter(steps=2), tmp_path)
    assert agent.saves == saves


@pytest.mark.parametrize("error", [KeyboardInterrupt, bp.TrainingError])
def test_it_saves_however_it_stops(tmp_path, error):
    with pytest.raises(error):
        train(agent := Counter(error=error), tmp_path)
    assert agent.saves == [0, 1]


def test_another_algorithm_keeps_only_the_settings_that_were_changed():
    written = bp.PPO().model_dump(mode="json") | {"learning_rate": 0.01}
    job = Job(files=FILES, config=Config(algorithm=written))
    assert job.with_algorithm("direct").config.algorithm == {"name": "direct", "learning_rate": 0.01}
    assert job.with_algorithm("ppo") == job


@pytest.mark.parametrize("name", ["plain", "adjusted", "weekly"])
def test_a_job_of_format_2_still_knows_its_bars_and_reads_them_as_it_did(name, tmp_path):
    run = shutil.copytree(SAMPLES / "run-1", tmp_path / "run")
    shutil.copy(SAMPLES / "job-2" / f"{name}.json", run / "job.json")
    job = Job.read(run).resumed((str(SAMPLES / "job-2" / "bars.csv"),), Config())
    parts = job.load_bars()
    job.bound_to(parts).write(run)
    assert Job.read(run).bound_to(parts) == Job.read(run)
    assert parts.history["close"].equals(parts.history["raw_close"]) == (name == "plain")
    with pytest.raises(bp.DataError, match="not the bars"):
        (other := job.resumed((), Config(test=0.5))).bound_to(other.load_bars())


def test_training_on_from_a_run_keeps_its_reading_options(tmp_path):
    run = shutil.copytree(SAMPLES / "run-1", tmp_path / "run")
    meaning = {"adjusted": False, "times_at_end": True, "resample": "1h", "timezone": "UTC"}
    Job(files=FILES, config=Config(data=meaning | {"date_order": "dmy"})).write(run)
    assert Job(files=FILES, config=Config()).with_options_of(run).config.data == meaning | {"date_order": "dmy"}
    other = Job(files=("other.csv",), config=Config(data={"resample": "4h"}))
    assert other.with_options_of(run).config.data == meaning | {"resample": "4h"}


def test_a_job_reads_its_files_again_as_it_first_did(tmp_path):
    run, path = shutil.copytree(SAMPLES / "run-1", tmp_path / "run"), tmp_path / "bars.csv"
    path.write_text("Date,Close\n31/01/2024,5\n01/02/2024,6\n")
    job = Job(files=(str(path),), config=Config(test=0))
    job.bound_to(job.load_bars()).write(run)
    path.write_text("Date,Close\n01/02/2024,6\n")
    assert Job.read(run).load_bars().history.index.month.tolist() == [2]
