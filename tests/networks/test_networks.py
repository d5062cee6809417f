import json
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
import networks
from btprep.config import Config, make_agent
from btprep.encoders import CausalConv
from btprep.encoders.series import encode_windows
from btprep.testing import check_encoder
from networks.autoencoder import pretrain
from networks.revin import RevIN
from networks.stacked_lstm import TwoLSTMs
from tests.helpers import BARS, decide, lively, run_python

ENCODERS = {entry.name: entry.load() for entry in entry_points(group="btprep.encoders")}
POLICIES = {name: {"encoder": name} for name in ENCODERS} | {"stacked_lstm": {"name": "stacked_lstm"}}
FEATURES = ["zscore(diff(log(close)), 64)"]


def test_every_file_is_offered_by_name_or_is_the_autoencoder():
    across = entry_points(group="btprep.cross_asset").names
    files = {path.stem for path in Path(networks.__file__).parent.glob("[!_]*.py")}
    assert files == {
        *POLICIES,
        *across,
        "autoencoder",
    }


@pytest.mark.parametrize("name", ENCODERS)
def test_every_encoder_passes_the_checks(name):
    check_encoder(ENCODERS[name]())


@pytest.mark.parametrize("name", ENCODERS)
def test_keras_own_default_layout_changes_no_encoder(name):
    x, usual = np.random.default_rng(0).normal(size=(2, 32, 3)).astype("float32"), ENCODERS[name]()
    expected = usual(x)
    keras.config.set_image_data_format("channels_first")
    try:
        (other := ENCODERS[name]())(x)
    finally:
        keras.config.set_image_data_format("channels_last")
    other.set_weights(usual.get_weights())
    np.testing.assert_array_equal(other(x), expected)


@pytest.mark.parametrize("name", [name for name, kind in ENCODERS.items() if hasattr(kind, "encode_series")])
@pytest.mark.parametrize("window", [2, 11])
def test_each_fast_path_equals_its_per_window_twin_in_values_and_gradients(name, window):
    x = np.random.default_rng(0).normal(size=(2, 30, 3)).astype("float32")
    encoder = ENCODERS[name](4) if name == "variable_selection" else ENCODERS[name](window, 4)
    with tf.GradientTape(persistent=True) as tape:
        outputs = encode_windows(encoder, x, encoder.window), encoder.encode_series(x)
        losses = [tf.reduce_mean(y**2) for y in outputs]
    slow, fast = ([y, *tape.gradient(loss, encoder.weights)] for y, loss in zip(outputs, losses, strict=True))
    for ours, theirs in zip(fast, slow, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_every_model_is_found_by_name_and_decides_the_same_in_a_new_process(tmp_path):
    expected = {}
    for name, table in POLICIES.items():
        agent = lively(make_agent(Config(policy=table | {"units": [4]}, algorithm={"name": "ppo"})))
        agent.save(tmp_path / name)
        expected[name] = decide(agent)
    code = """
import json, sys, btprep as bp
from tests.helpers import decide
print(json.dumps({name: decide(bp.load(f"{sys.argv[1]}/{name}")) for name in sys.argv[2:]}))
"""
    assert json.loads(run_python(code, tmp_path, *POLICIES, cwd=Path(__file__).parents[2])) == expected


@pytest.mark.slow
def test_a_users_own_networks_py_is_never_run_and_a_clash_is_named(tmp_path):
    (tmp_path / "networks.py").write_text("raise SystemExit('imported')")
    (tmp_path / "tcn.toml").write_text("[policy]\nencoder = 'tcn'")
    command = [sys.executable, "-m", "btprep", "train", "--steps", "0", "--test", "0"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    clash = subprocess.run([*command, "--config", "tcn.toml"], cwd=tmp_path, capture_output=True, text=True)
    assert clash.returncode == 2
    assert f"{tmp_path / 'networks.py'} has the same name" in clash.stderr


def test_revin_shows_its_encoder_the_same_window_at_any_level_and_scale():
    encoder, x = RevIN(CausalConv(8, 4)), np.random.default_rng(0).normal(size=(2, 8, 3)).astype("float32")
    np.testing.assert_allclose(encoder(50 * x + 20)[:, :4], encoder(x)[:, :4], atol=1e-4)


def test_only_the_second_of_the_stacked_lstms_sees_the_account_and_only_the_first_the_return():
    cell, x = TwoLSTMs(3, 5, encoding_width=2), tf.ones((1, 6))
    with tf.GradientTape() as tape:
        tape.watch(x)
        first_output = cell(x, [tf.zeros((1, size)) for size in cell.state_size])[1][0]
    assert (tape.gradient(first_output, x)[0].numpy() != 0).tolist() == [True, True, True, False, False, False]
    assert cell.second.kernel.shape[0] == 3 + 2 + 3


def test_pretraining_lowers_the_error_and_the_agent_keeps_the_weights():
    encoder = CausalConv(8, filters=16)
    errors = pretrain(encoder, BARS, FEATURES, updates=150)
    assert pretrain(CausalConv(8, filters=16), BARS, FEATURES, updates=1)[0] == errors[0]
    assert errors[-10:].mean() < 0.2 * errors[0]
    pretrained = encoder.get_weights()[0]
    bp.Agent(bp.RecurrentPolicy(FEATURES, encoder)).fit(BARS, 0)
    np.testing.assert_array_equal(encoder.get_weights()[0], pretrained)
