import shutil
from pathlib import Path

from btprep.cli.jobs import plan_job, read_like

SAMPLE = Path(__file__).parents[1] / "samples" / "run-1"


def test_flags_that_were_given_are_laid_over_the_config(tmp_path):
    (tmp_path / "a.toml").write_text("seed = 3\nsteps = 9\n[data]\nadjusted = true\ntimezone = 'UTC'")
    config = plan_job(None, tmp_path / "a.toml", {"timezone": "-05:00"}, seed=None, steps=0).config
    assert (config.seed, config.steps, config.data) == (3, 0, {"adjusted": True, "timezone": "-05:00"})


def test_other_files_keep_the_meaning_of_the_runs_own_but_not_their_layout(tmp_path, capsys):
    run, own, other = shutil.copytree(SAMPLE, tmp_path / "run"), tmp_path / "own.csv", tmp_path / "other.csv"
    own.write_text("time,close\n03/04/2020 12:00,5")
    other.write_text("time,close\n03/14/2020 12:00,5")
    plan_job([str(own)], None, {"timezone": "-05:00", "date_order": "dmy"}).write(run)

    def read(file, **flags):
        return read_like(run, [str(file)], None, flags)[1].index[0].isoformat(), capsys.readouterr().err

    assert read(own)[0] == "2020-04-03T17:00:00+00:00"
    assert read(other) == ("2020-03-14T17:00:00+00:00", "Reading with the run's options: timezone=-05:00.\n")
    assert read(other, timezone="UTC") == ("2020-03-14T12:00:00+00:00", "")
