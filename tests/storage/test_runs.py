import io
import itertools
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import filelock
import keras
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep._runtime.internals import layers_in
from btprep.data.instruments import fingerprint
from btprep.layers import base
from btprep.storage.folder import reading
from btprep.storage.runs import _read_members
from tests.helpers import BARS, ROUND, decide, small_agent, small_policy, weights_of

SAMPLE = Path(__file__).parents[1] / "samples" / "run-1"
SCHEDULES = {
    "learning_rate": bp.Schedule(start=0.01, end=0.001, steps=6 * ROUND, shape="exponential"),
    "entropy": bp.Schedule(start=0.1, end=0, steps=5 * ROUND),
}


class Mean(keras.layers.Layer):
    def call(self, x):
        return keras.ops.mean(x, axis=1)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def rewrite(run, member, change):
    with zipfile.ZipFile(run / "agent.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(run / "agent.keras", "w") as archive:
        for name, content in (members | {member: change(members[member])}).items():
            archive.writestr(name, content)


def json_with(**changes):
    return lambda content: json.dumps(json.loads(content) | changes)


def test_a_loaded_agent_decides_the_same_and_trains_on_to_the_weights_of_an_unbroken_one(tmp_path):
    unbroken = small_agent(small_policy(cell="gru", units=[5, 3]), seed=7, **SCHEDULES).fit(BARS, 2 * ROUND)
    unbroken.save(tmp_path)
    loaded = bp.load(tmp_path)
    assert (loaded.market, loaded.algorithm, loaded.seed) == (unbroken.market, unbroken.algorithm, 7)
    pd.testing.assert_frame_equal(loaded.learning_curve, unbroken.learning_curve)
    pd.testing.assert_frame_equal(loaded.backtest(BARS).frame, unbroken.backtest(BARS).frame)
    np.testing.assert_array_equal(*(weights_of(agent.fit(BARS, 4 * ROUND)) for agent in (loaded, unbroken)))


def test_a_run_of_format_1_opens_whole():
    expected, bars = json.loads((SAMPLE / "expected.json").read_text()), bp.read_bars(SAMPLE / "bars.csv")
    agent = bp.load(SAMPLE)
    assert agent.backtest(bars).frame.target.tolist() == expected["targets"]
    assert agent.read_out(bars).values.tolist() == pytest.approx(expected["values"], abs=1e-4)
    assert agent._state.trainer.position.fingerprint == fingerprint(bars)
    curve = agent.fit(bars, 2 * ROUND).learning_curve
    assert curve["loss"].tolist() == pytest.approx(expected["losses_after_two_more_rounds"], rel=1e-3)


def test_a_run_of_format_1_with_every_kind_of_part_decides_as_it_did():
    folder = SAMPLE.with_name("parts-1")
    for found, expected in zip(
        decide(bp.load(folder)), json.loads((folder / "expected.json").read_text()), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)


LOAD_THEN_DIE_SAVING = """
import os, signal, sys, btprep, keras, numpy, tensorflow as tf
agent = btprep.load(sys.argv[1])
print(tf.config.threading.get_intra_op_parallelism_threads())
print(keras.saving.load_model(sys.argv[1] + "/agent.keras").name, flush=True)
numpy.savez = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
agent.save(sys.argv[1])
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run, its file as it was, and a new process that loaded it and was killed while saving it again."""
    run = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("killed") / "run")
    rewrite(run, "btprep.json", json_with(workers={"envs": 4, "tensorflow_threads": 3}))
    before = (run / "agent.keras").read_bytes()
    child = subprocess.run([sys.executable, "-c", LOAD_THEN_DIE_SAVING, run], capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL, child.stderr
    return run, before, child


def test_the_file_is_a_keras_model_and_the_saved_thread_count_applies_in_a_new_process(killed):
    assert killed[2].stdout.split() == ["3", "policy"]


def test_a_kill_in_the_middle_of_a_save_leaves_the_last_one_whole(killed):
    run, before, _ = killed
    assert list(run.glob(".saving-*/agent.keras"))
    assert (run / "agent.keras").read_bytes() == before


def test_a_class_of_the_users_own_needs_custom_objects(tmp_path):
    small_agent(small_policy(encoder=Mean(), window=5)).fit(BARS, 0).save(tmp_path)
    with pytest.raises(bp.RunError, match=r"'Mean'.*custom_objects"):
        bp.load(tmp_path)
    assert isinstance(bp.load(tmp_path, custom_objects={"Mean": Mean}).policy.streams["market"].encoder, Mean)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("way", ["module", "entry point", "lambda", "pickle", "expression"])
def test_loading_runs_no_code_from_the_run(run, tmp_path, monkeypatch, way):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()"
    (tmp_path / "planted.py").write_text(f"{code}\nclass Planted: pass")
    monkeypatch.syspath_prepend(tmp_path)

    def policy_with(**changes):
        def change(content):
            policy = json.loads(content)
            policy["config"]["streams"]["market"]["config"].update(changes)
            return json.dumps(policy)

        return change

    with pytest.warns(UserWarning, match="lambda"):
        as_lambda = keras.saving.serialize_keras_object(lambda x, path=str(marker): Path(path).touch())
    pickled = io.BytesIO()
    np.savez(pickled, x=np.array([Touch(marker)]))
    planted = {"module": "planted", "class_name": "Planted", "config": {}, "registered_name": "Planted"}
    tampering = {
        "module": ("config.json", policy_with(encoder=planted)),
        "entry point": ("btprep.json", json_with(entry_points={"encoder": ["planted:Planted"]})),
        "lambda": ("config.json", policy_with(encoder=as_lambda)),
        "pickle": ("training.npz", lambda _: pickled.getvalue()),
        "expression": ("config.json", policy_with(features=[code])),
    }
    rewrite(run, *tampering[way])
    with pytest.raises(bp.RunError):
        bp.load(run)
    assert not marker.exists()


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:9000], lambda whole: whole[:9000] + b"\xff\x01" + whole[9002:]]
)
def test_a_damaged_run_is_refused(run, damage):
    (run / "agent.keras").write_bytes(damage((run / "agent.keras").read_bytes()))
    with pytest.raises(bp.RunError, match="Cannot read the run"):
        bp.load(run)


def test_any_damage_to_the_zips_own_records_is_a_run_error_that_names_the_file(run):
    file, messages = run / "agent.keras", []
    whole = file.read_bytes()
    start = whole.rindex(b"PK\x01\x02")
    for at, value in itertools.product(range(start, start + 46), (1, 8, 12, 14, 99, 255)):
        file.write_bytes(whole[:at] + bytes([value]) + whole[at + 1 :])
        try:
            with reading(run):
                _read_members(file, run)
        except bp.RunError as error:
            messages.append(str(error))
    assert all(str(file) in message for message in messages)
    assert {True} == {any(x in message for message in messages) for x in ("encrypted", "decompress", "not supported")}


def test_a_missing_run_and_a_newer_format_are_explained(run):
    with pytest.raises(bp.RunError, match="no run in"):
        bp.load(run.parent)
    rewrite(run, "btprep.json", json_with(format=99, btprep="7.0"))
    with pytest.raises(bp.RunError, match=r"Upgrade to btprep 7\.0"):
        bp.load(run)


def test_a_folder_that_cannot_be_written_is_explained(run):
    with pytest.raises(bp.RunError, match="Cannot write"):
        bp.load(run).save(run / "bars.csv" / "inside")


def test_a_run_that_used_the_users_own_sign_never_gets_btpreps_in_its_place(run):
    def with_sign(content):
        policy = json.loads(content)
        stream = policy["config"]["streams"]["market"]["config"]
        stream["features"] = [f"sign({text})" for text in stream["features"]]
        return json.dumps(policy)

    rewrite(run, "config.json", with_sign)
    with pytest.raises(bp.RunError, match="sign"):
        bp.load(run)
    small_agent(small_policy(features=["sign(diff(close))"])).fit(BARS, 0).save(run / "new")
    assert bp.load(run / "new").policy.streams["market"].features.builtin_functions == ["diff", "sign"]


@pytest.mark.parametrize("sample", ["run-1", "0.2.0/direct", "0.2.0/futures"])
def test_an_old_run_keeps_btpreps_functions_when_a_user_takes_all_their_names(sample, monkeypatch, tmp_path):
    class Mine(bp.layers.CausalLayer):
        arity = 7

    for name in base.STOCK:
        monkeypatch.setitem(base.FUNCTIONS, name, Mine)
    bp.load(SAMPLE.parent / sample).save(tmp_path)
    assert not any(isinstance(layer, Mine) for layer in layers_in(bp.load(tmp_path).policy))


def test_a_run_replaces_only_one_that_its_agent_wrote_or_came_from(run, tmp_path):
    first, second, other = bp.load(run), bp.load(run), bp.Agent(bp.Rule("sign(diff(close))"))
    (file := run / "agent.keras").chmod(0o640)
    first.save(run)
    first.save(run)
    saved = file.read_bytes()
    for agent in (second, other):
        with pytest.raises(bp.RunError, match="overwrite=True"):
            agent.save(run)
    assert (file.read_bytes(), (run / "job.json").exists()) == (saved, True)
    other.save(run, overwrite=True)
    assert not (run / "job.json").exists()
    assert (str(bp.load(run).policy), file.stat().st_mode & 0o777) == (str(other.policy), 0o640)


def test_a_run_that_a_command_is_writing_is_never_replaced(run):
    agent, before = bp.load(run), (run / "agent.keras").read_bytes()
    with filelock.FileLock(run / ".lock"), pytest.raises(bp.RunError, match="A command is writing"):
        agent.save(run, overwrite=True)
    assert (run / "agent.keras").read_bytes() == before
    agent.save(run)
