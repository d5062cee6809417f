"""What differs on Windows, on a GPU and under another Keras configuration. The first two are only simulated."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep._runtime import files, processes
from btprep.encoders import probes
from btprep.errors import RunError
from tests.helpers import run_python

WAYS_IN = """
import btprep
for way in ["btprep.Agent", "btprep.Rule", "btprep.Ensemble", "btprep.PPO", "btprep.encoders", "import networks.tcn"]:
    try:
        exec(way)
    except btprep.ConfigError as error:
        print(error)
"""
FORKING = """
import multiprocessing, btprep as bp
agent, bars = bp.Agent, bp.synthetic.sine(50)
def attempt(work):
    try:
        print(len(work()), flush=True)
    except bp.RunError as error:
        print(error, flush=True)
def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=attempt, args=[work], daemon=True)
    child.start()
    child.join(60)
in_a_fork(lambda: bp.compute_features(bars, "close"))  # TensorFlow is imported, and has not started
(agent := bp.Agent(bp.Rule("sign(diff(close))"))).backtest(bars)
in_a_fork(lambda: agent.backtest(bars[1:]).returns)
in_a_fork(lambda: bp.compute_features(bars, "close"))
in_a_fork(lambda: bp.Agent().fit(bars))
in_a_fork(agent.live)
in_a_fork(lambda: bp.backtest(bars.close * 0, bars).returns)  # a small one runs on NumPy
"""
ON_ANOTHER_DEVICE = """
import btprep, numpy as np, tensorflow as tf
from btprep._runtime import compiling
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
compiling.has_gpu = lambda: True
with tf.device("CPU:1"):
    weight = tf.Variable(2.0, dtype="float64")
packed, step = (kind(lambda x: x * weight, xla=True) for kind in (compiling.Packed, compiling.Compiled))
print(packed(np.array(3.0)))
weight.assign(4.0)
print(packed(np.array(3.0)), step(np.array(3.0), weights=compiling.Snapshot([weight])).device[-5:])
"""


def test_a_fork_is_refused_once_tensorflow_has_started():
    early, *late, plain = run_python(FORKING).splitlines()
    assert (early, ["with spawn" in line for line in late], plain) == ("50", [True] * 4, "49")


def test_loops_over_single_bars_run_on_the_cpu_wherever_the_weights_are():
    assert run_python(ON_ANOTHER_DEVICE).split() == ["6.0", "12.0", "CPU:0"]


def test_an_encoder_that_convolves_across_features_by_keras_default_is_refused():
    def fault(**layout):
        return probes.batch_fault(keras.Sequential([keras.layers.Conv1D(2, 2, **layout)]), probes.noise(3)(8))

    keras.config.set_image_data_format("channels_first")
    try:
        assert "across the features" in fault()
        assert fault(data_format="channels_last") is None
    finally:
        keras.config.set_image_data_format("channels_last")


def test_another_backend_in_keras_json_is_refused_by_every_way_in(tmp_path):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "jax"}))
    env = os.environ | {"KERAS_HOME": str(tmp_path), "KERAS_BACKEND": ""}
    child = subprocess.run([sys.executable, "-c", WAYS_IN], env=env, capture_output=True, text=True)
    assert child.stdout.count("Keras is set to use jax") == 6, child.stderr


def test_a_file_that_windows_has_open_is_replaced_once_it_is_closed(tmp_path, monkeypatch):
    error, replace = PermissionError(13, "Access is denied"), Path.replace
    error.winerror, refusals = 5, iter([True] * 3 + [False] + [True] * 99)

    def as_windows(draft, target):
        if next(refusals):
            raise error
        return replace(draft, target)

    def write(text):
        with files.replacing(tmp_path / "a", files.FileKind("text", Path.is_file)) as draft:
            draft.write_text(text)

    monkeypatch.setattr(Path, "replace", as_windows)
    monkeypatch.setattr(files, "WAITS", [0] * 5)
    write("first")
    with pytest.raises(RunError, match="Access is denied"):
        write("second")
    assert (tmp_path / "a").read_text() == "first"


@pytest.mark.parametrize(("windows", "typed"), [(False, "--out 'my runs\\a'"), (True, '--out "my runs\\a"')])
def test_a_command_is_quoted_for_the_systems_shell(windows, typed, monkeypatch):
    monkeypatch.setattr(processes, "WINDOWS", windows)
    assert processes.as_typed("--out", "my runs\\a") == typed


def test_networks_are_probed_without_tensor_float_32():
    enabled, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    layer = keras.layers.Lambda(lambda x: seen.append(enabled()) or x)
    assert probes.part_that_looks_ahead(layer, np.ones((2, 8, 1), "float32")) is None
    assert (set(seen), enabled()) == ({False}, True)
