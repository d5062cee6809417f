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

WAYS_IN = """
import btprep
for way in ["btprep.Agent", "btprep.Rule", "btprep.Trader", "btprep.PPO", "btprep.encoders", "import networks.tcn"]:
    try:
        exec(way)
    except btprep.ConfigError as error:
        print(error)
"""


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
        with files.replacing(tmp_path / "a") as draft:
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
