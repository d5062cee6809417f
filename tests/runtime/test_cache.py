"""Compiled code is kept between processes only where that is safe, and a damaged entry costs only time."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from btprep import BtprepWarning
from btprep._runtime import code_cache, xla
from tests.helpers import run_python
from tests.live.agents import DAILY

SCALING = """
import resource, sys, btprep, numpy as np, tensorflow as tf
from btprep._runtime.compiling import Compiled

weight = tf.Variable(float(sys.argv[1]), dtype="float64")
if sys.argv[2:] == ["full"]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
for factor in range(1, 6):  # a graph for each kind of damage
    print(Compiled(lambda x: factor * x * weight, xla=True)(np.array(2.0)).numpy())
"""
DAMAGES = [
    lambda whole: b"",
    lambda whole: whole[: len(whole) // 2],
    lambda whole: whole[:1000] + bytes(512) + whole[1512:],
    lambda whole: whole[:-300] + bytes([whole[-300] ^ 1]) + whole[-299:],
    lambda whole: whole + b"more",
]
FLIPPED = """
import keras
class Flipped(keras.layers.Layer):
    def call(self, x):
        return {}x[:, -1] * 100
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
    monkeypatch.setattr(xla, "_folder", xla._folder)  # so that it is put back

    def with_cache(folder, flags=""):
        monkeypatch.setenv("BTPREP_CACHE", str(folder))
        monkeypatch.setenv("TF_XLA_FLAGS", flags)
        xla.configure()
        return xla.cache_folder()

    return with_cache


def scaled(cache, weight, *more):
    return list(map(float, run_python(SCALING, weight, *more, env=os.environ | {"BTPREP_CACHE": str(cache)}).split()))


def test_the_next_process_compiles_only_what_is_damaged(tmp_path):
    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}

    assert scaled(tmp_path, 3) == [6, 12, 18, 24, 30]
    kept = written()
    assert (scaled(tmp_path, 4), written()) == ([8, 16, 24, 32, 40], kept)
    for path, damage in zip(kept, DAMAGES, strict=True):
        path.write_bytes(damage(path.read_bytes()))
        assert not code_cache._read(path)
    assert scaled(tmp_path, 5) == [10, 20, 30, 40, 50]
    assert all(map(code_cache._read, kept))


def test_a_failed_write_costs_only_time(tmp_path):
    assert scaled(tmp_path, 3, "full") == [6, 12, 18, 24, 30]
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.slow
def test_an_edited_encoder_trades_with_its_new_code(tmp_path):
    def python(*arguments):
        return run_python(*arguments, cwd=tmp_path, env=os.environ | {"BTPREP_CACHE": str(tmp_path / "cache")})

    def targets(sign):
        (tmp_path / "flipped.py").write_text(FLIPPED.format(sign))
        python(COMMAND, "backtest", "run", "bars.csv", "--code", "mine.py", "--csv", "out.csv")
        return pd.read_csv(tmp_path / "out.csv").target.dropna()

    DAILY.to_csv(tmp_path / "bars.csv")
    (tmp_path / "mine.py").write_text("import flipped, keras\nkeras.saving.get_custom_objects().update(vars(flipped))")
    (tmp_path / "flipped.py").write_text(FLIPPED.format(""))
    python(
        "import btprep as bp, flipped\n"
        "policy = bp.FeedForwardPolicy(['returns(close) * 100'], flipped.Flipped(), window=2)\n"
        "agent = bp.Agent(policy, algorithm=bp.PPO()).fit(bp.read_bars('bars.csv'), 0)\n"
        "[weight.assign(weight * 1000) for weight in policy.head.weights if 'bias' not in weight.path]\n"
        "agent.save('run')"
    )
    assert (targets("") != targets("-")).mean() > 0.5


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


@pytest.mark.parametrize("name", [r"C:\Users\me", 'a "quoted" name'])
def test_any_folder_will_do_since_xla_is_never_told_of_it(configure, tmp_path, name):
    assert configure(tmp_path / name).parent == tmp_path / name
    assert str(tmp_path) not in os.environ["TF_XLA_FLAGS"]


def test_pruning_deletes_only_its_own_entries_and_the_stalest_first(configure, tmp_path):
    folder = configure(tmp_path)
    (other := tmp_path / "btprep-earlier").mkdir()
    files = [folder / "notes.txt", other / "btprep_a", folder / "btprep_b", folder / "btprep_c"]
    for age, path in enumerate(files):
        path.write_bytes(bytes(10))
        os.utime(path, (age, age))
    xla.prune(25)
    assert [path.exists() for path in files] == [True, False, True, True]


@pytest.mark.slow
def test_predict_from_cron_answers_alike_from_kept_code_and_needs_no_tensorflow_without_news(tmp_path):
    run = Path(__file__).parents[1] / "samples" / "run-1"

    def predict(bars, state="state", cache=tmp_path / "cache"):
        bars.to_csv(tmp_path / "download.csv")
        arguments = "predict", run, "download.csv", "--state", state, "--skip-seen"
        return run_python(COMMAND, *arguments, cwd=tmp_path, env=os.environ | {"BTPREP_CACHE": str(cache)}).splitlines()

    predict(DAILY[:100])
    shutil.copy(tmp_path / "state", tmp_path / "copy")
    *answers, imported = predict(DAILY[50:120])
    assert (len(answers), imported) == (20, "True")
    assert list((tmp_path / "cache").glob("*/*.xla"))
    assert predict(DAILY[50:120], "copy", "off")[:-1] == answers
    assert predict(DAILY[60:120]) == ["False"]
