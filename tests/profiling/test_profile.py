import io
import json
import sys
import time
from contextlib import redirect_stderr
from functools import partial

import backtrader as bt
import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib import pyplot

import btprep as bp
from btprep.cli import main
from btprep.layers import Rolling, register
from btprep.profiling import profiler
from btprep.profiling.measuring import steps_in_a_round
from btprep.timers import timer
from tests.helpers import BARS, ROUND, SMALL_CONFIG, small_agent, small_policy, weights_of

PLANTED_BYTES = 120_000_000
FUSED = ["preprocessing", "encoder forward", "encoder backward", "recurrent core", "broker", "optimiser"]


def burdened(x):
    """`x`, after a loop over a large array that XLA can neither skip nor fuse away."""
    seed = tf.stop_gradient(tf.cast(tf.reduce_any(x != 0), tf.float32))
    large = seed + tf.range(PLANTED_BYTES // 4, dtype=tf.float32)
    _, large = tf.while_loop(lambda n, _: n < 1 + seed, lambda n, y: (n + 1, y * 0.5 + n), (0.0, large))
    return x + tf.cast(tf.minimum(tf.reduce_min(large), 0), x.dtype)


class HeavyLayer(keras.layers.Layer):
    def call(self, x):
        return burdened(x)


class HeavyEncoder(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight((shape[-1],), "ones")

    def call(self, windows):
        return burdened(windows)[:, -1] * self.scale


class HeavyFeature(Rolling):
    def compute(self, x, period):
        new = x[:, period - 1 :]
        return burdened(new) if (x.shape[1] or 0) > 1000 else new  # the agent's many checks of it stay quick


class HeavyStrategy(bt.Strategy):
    def next(self):
        if len(self) % 8 == 0:
            with timer("my own"):
                np.zeros(PLANTED_BYTES, np.uint8)
                time.sleep(0.1)


def assert_blamed(profile, stage):
    table = profile.table
    assert profile.work.per_round.idxmax() == stage, profile
    assert table.per_round[stage] > 0.4 * profile.round_seconds, profile
    assert table.peak_bytes[stage] > 0.8 * PLANTED_BYTES, profile
    assert table.peak_bytes.drop([stage, "compiling"]).max() < 0.4 * PLANTED_BYTES, profile


def one_thread(policy=None):
    return small_agent(policy, workers=bp.Workers(envs=4, threads=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "stage"),
    [
        (lambda: {"preprocessor": HeavyLayer()}, "preprocessing"),
        (lambda: {"encoder": HeavyEncoder(), "window": 5}, "encoder forward"),
    ],
    ids=["layer", "encoder"],
)
def test_work_and_memory_planted_in_the_model_are_put_down_to_their_stage(parts, stage):
    assert_blamed(one_thread(small_policy(**parts())).profile(BARS, rounds=2), stage)


@pytest.mark.slow
def test_those_planted_in_a_cached_feature_are_put_down_to_preprocessing_once():
    register("heavy")(HeavyFeature)
    table = one_thread(small_policy(features=["heavy(zscore(close, 8), 2)"])).profile(BARS, rounds=2).table
    assert table.once.drop(["compiling", "other"]).idxmax() == "preprocessing", table
    assert table.per_round["preprocessing"] == 0
    assert table.peak_bytes["preprocessing"] > 0.8 * PLANTED_BYTES, table
    assert table.peak_bytes.drop(["preprocessing", "compiling"]).max() < 0.4 * PLANTED_BYTES, table


@pytest.mark.slow
def test_those_planted_in_a_strategy_are_put_down_to_it_also_in_other_processes():
    market = bp.Market(episode_bars=20)
    make = partial(gym.make, "btprep/Backtrader-v0", bars=BARS, market=market, window=8, strategy=HeavyStrategy)
    profile = small_agent(workers=bp.Workers(envs=2, threads=1, processes=True)).profile(make, rounds=3)
    assert_blamed(profile, "strategy")
    assert (profile.table.per_round[["backtrader", "starting episodes"]] > 0).all()
    assert "broker" not in profile.table.index


@pytest.mark.slow
def test_scans_change_one_setting_each_and_leave_a_trained_agent_as_it_was(monkeypatch):
    trained, time_rounds = [], profiler.time_rounds

    def noting(copy, *arguments):
        trained.append((copy.spec.policy.streams["market"].window, copy.spec.market.episode_bars))
        return time_rounds(copy, *arguments)

    monkeypatch.setattr(profiler, "time_rounds", noting)
    algorithm, workers = bp.DQN(unroll=8, batch_size=4), bp.Workers(envs=4, threads=1)
    agent = bp.Agent(small_policy(), algorithm=algorithm, workers=workers).fit(BARS, ROUND, progress=False)
    before = weights_of(agent)
    profile = agent.profile(BARS, rounds=2, window=[5, 9], episode_bars=[4])
    assert (weights_of(agent) == before).all()
    assert agent.steps == ROUND
    assert profile.table.per_round["sampling"] > 0
    assert trained == [(5, 1024), (9, 1024), (5, 4)]
    assert {name: list(scan) for name, scan in profile.scans.items()} == {"window": [5, 9], "episode_bars": [4]}


@pytest.fixture(scope="module")
def profiled():
    """The first instrument has no bars, as when it lists after the training bars end."""
    agent = one_thread()
    with redirect_stderr(io.StringIO()) as said:
        profile = agent.profile({"unlisted": BARS[:0], "listed": BARS}, rounds=2, threads=[1, 2])
    return agent, profile, said.getvalue()


@pytest.mark.slow
def test_each_profile_is_announced_and_the_agents_own_is_made_once(profiled):
    said = [line.partition(".")[0] for line in profiled[2].splitlines()]
    assert said == ["Profiling the agent as it is (1 of 2)", "Profiling threads = 2 (2 of 2)"]


def test_every_stage_has_a_row_and_the_fused_ones_say_so(profiled):
    agent, profile, _ = profiled
    table = profile.table
    assert list(table.index[table.fused]) == FUSED
    assert (table.once[["reading data", "preprocessing", "compiling"]] > 0).all()
    assert (table.per_round[["starting episodes", "recurrent core", "waiting"]] > 0).all()
    assert table.per_round["compiling"] == 0
    assert profile.steps_per_second == ROUND / profile.round_seconds
    assert "encoder backward *" in repr(profile)
    assert not agent.policy.built


def test_the_summary_is_strict_json_and_the_plot_has_a_row_for_each_scan(profiled):
    profile = profiled[1]
    summary = json.loads(json.dumps(profile.summary(), allow_nan=False))
    assert summary["stages"]["broker"]["per_round"] == profile.table.per_round["broker"]
    assert [point["value"] for point in summary["scans"]["threads"]] == [1, 2]
    figure = profile.plot()
    assert [axes.get_xlabel() for axes in figure.get_axes()][2:] == ["peak MB"] + ["threads"] * 3
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("bars", "options", "message"),
    [
        (BARS, {"rounds": 0}, "rounds = 0"),
        (BARS, {"threads": [0]}, "threads = 0"),
        (BARS, {"window": 8}, "window = 8"),
        (BARS, {"round": 2}, "no setting 'round'"),
        (partial(gym.make, "CartPole-v1"), {"episode_bars": [8]}, "ends its own episodes"),
    ],
)
def test_mistakes_are_refused_before_any_work(bars, options, message):
    with pytest.raises(bp.ConfigError, match=message):
        small_agent().profile(bars, **options)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["btprep", "profile", *arguments])
        monkeypatch.setattr("warnings.showwarning", None)  # which the command replaces
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("afresh", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_prints_json_and_draws(command, tmp_path, monkeypatch, profiled, afresh):
    def made_earlier(agent, bars, reading, options):
        assert (steps_in_a_round(agent), options.rounds) == (ROUND, 1)
        assert reading.seconds > 0
        assert bars.index[0] == BARS.index[0]
        return profiled[1]

    if not afresh:
        monkeypatch.setattr("btprep.profiling.profiler.profile_loaded", made_earlier)
    BARS.to_csv(tmp_path / "bars.csv")
    (tmp_path / "small.toml").write_text(SMALL_CONFIG + "threads = 1")
    status, out, err = command("bars.csv", "--config", "small.toml", "--rounds", "1", "--json", "--plot", "p.png")
    assert status == 0, err
    assert json.loads(out)["round_steps"] == ROUND
    assert json.loads(out)["stages"]["reading data"]["once"] > 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--threads", "1;2"], "commas"), (["--plot", "p.txt"], ".png"), (["--window", "0"], "window = 0")],
)
def test_the_command_explains_a_mistake(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2
    assert message in err
