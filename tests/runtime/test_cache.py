"""Compiled code is kept between processes only where that is safe, and a damaged entry costs only time."""

import os
import shutil
from pathlib import Path

import pytest

from btprep import BtprepWarning
from btprep._runtime import xla
from tests.helpers import run_python
from tests.live.agents import DAILY

SCALING = """
import sys, btprep, numpy as np, tensorflow as tf
from btprep._runtime.compiling import Compiled
from btprep._runtime.tracing import Recipe

weight = tf.Variable(float(sys.argv[1]), dtype="float64")
def scaled(x):
    print("traced")
    return x * weight
print(Compiled(scaled, xla=True, recipe=Recipe(("scaled",), [weight]))(np.array(2.0)).numpy())
"""
COMMAND = """
import sys
from btprep.cli import main
try:
    main()
finally:
    print("tensorflow" in sys.modules)
"""


@pytest.fixture
def configure(monkeypatch):
    def with_cache(folder, flags=""):
        monkeypatch.setenv("BTPREP_CACHE", str(folder))
        monkeypatch.setenv("TF_XLA_FLAGS", flags)
        xla.configure()
        return xla.cache_folder()

    return with_cache


def test_the_next_process_neither_traces_nor_compiles_and_survives_entries_cut_short(tmp_path):
    def run(weight):
        return run_python(SCALING, weight, env=os.environ | {"BTPREP_CACHE": str(tmp_path)}).split()

    def entries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}

    assert run(3) == ["traced", "6.0"]
    kept = entries()
    assert {path.suffix for path in kept} == {".graph", ".pb"}
    assert (run(4), entries()) == (["8.0"], kept)
    for path in kept:
        os.truncate(path, path.stat().st_size // 2)
    assert run(5)[-2:] == ["traced", "10.0"]


def test_it_can_be_turned_off_and_leaves_a_users_own_flags_alone(configure, tmp_path):
    assert configure(tmp_path / "new").parent == tmp_path / "new"
    assert configure("off", os.environ["TF_XLA_FLAGS"]) is None
    assert configure(tmp_path, own := "--tf_xla_persistent_cache_directory=mine") is None
    assert os.environ["TF_XLA_FLAGS"] == own


@pytest.mark.parametrize(("mode", "within"), [(0o770, ""), (0o707, ""), (0o777, "private")])
def test_a_folder_that_others_could_change_is_not_used(configure, tmp_path, mode, within):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(mode)
    with pytest.warns(BtprepWarning, match="other users could change it"):
        assert configure(shared / within) is None


def test_pruning_deletes_only_its_own_entries_and_the_stalest_first(configure, tmp_path):
    folder = configure(tmp_path)
    (other := tmp_path / "btprep-earlier").mkdir()
    files = [folder / "notes.txt", other / "btprep_a", folder / "btprep_b", folder / "btprep_c"]
    for age, path in enumerate(files):
        path.write_bytes(bytes(10))
        os.utime(path, (age, age))
    xla.prune(25)
    assert [path.exists() for path in files] == [True, False, True, True]


def test_predict_from_cron_answers_alike_from_kept_traces_and_needs_no_tensorflow_without_news(tmp_path):
    run = Path(__file__).parents[1] / "samples" / "run-1"

    def predict(bars, state="state", cache=tmp_path / "cache"):
        bars.to_csv(tmp_path / "download.csv")
        arguments = "predict", run, "download.csv", "--state", state, "--skip-seen"
        return run_python(COMMAND, *arguments, cwd=tmp_path, env=os.environ | {"BTPREP_CACHE": str(cache)}).splitlines()

    predict(DAILY[:100])
    shutil.copy(tmp_path / "state", tmp_path / "copy")
    *answers, imported = predict(DAILY[50:120])
    assert (len(answers), imported) == (20, "True")
    assert list((tmp_path / "cache").glob("*/*.graph"))
    assert predict(DAILY[50:120], "copy", "off")[:-1] == answers
    assert predict(DAILY[60:120]) == ["False"]
