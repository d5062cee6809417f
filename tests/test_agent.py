import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import btprep as bp
from btprep.encoders import CausalConv
from tests.helpers import BARS, ROUND, small_agent, small_policy, weights_of


@pytest.fixture(scope="module")
def six_rounds():
    return small_agent().fit(BARS, 6 * ROUND)


def keras_encoder():
    return keras.Sequential([keras.layers.Conv1D(3, 2), keras.layers.Flatten(), keras.layers.Dense(4)])


def test_the_same_seed_gives_the_same_weights_however_the_steps_are_divided(six_rounds):
    again = small_agent().fit(BARS, 2 * ROUND).fit(BARS.copy(), 4 * ROUND - 5)
    assert again.steps == 6 * ROUND
    np.testing.assert_array_equal(weights_of(again), weights_of(six_rounds))


def test_the_seed_alone_sets_the_first_weights_of_keras_layers_too():
    first, second, other = (
        weights_of(small_agent(small_policy(encoder=keras_encoder(), window=5), seed=seed).fit(BARS, 0))
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, second)
    assert (first != other)[first != 0].mean() > 0.9


def test_a_built_encoder_keeps_its_weights():
    encoder = CausalConv(5, filters=4)
    encoder.build((None, 5, 1))
    before = encoder.get_weights()[0]
    small_agent(small_policy(encoder=encoder)).fit(BARS, 0)
    np.testing.assert_array_equal(encoder.get_weights()[0], before)


def test_global_generators_are_left_alone(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]  # noqa: NPY002

    before = states()
    small_agent().fit(BARS, ROUND).save(tmp_path)
    bp.load(tmp_path)
    assert states() == before


def test_a_plain_keras_encoder_trains_and_reloads(tmp_path):
    encoder = keras_encoder()
    agent = small_agent(small_policy(encoder=encoder, window=5)).fit(BARS, 0)
    before = encoder.get_weights()[0]
    agent.fit(BARS, ROUND).save(tmp_path)
    assert (encoder.get_weights()[0] != before).all()
    np.testing.assert_array_equal(weights_of(bp.load(tmp_path)), weights_of(agent))


def test_a_static_graph_trains_to_the_same_weights(six_rounds):
    static = small_agent(small_policy(static_graph=True)).fit(BARS, 6 * ROUND)
    np.testing.assert_allclose(weights_of(static), weights_of(six_rounds), atol=1e-4)


def test_other_bars_restart_the_environments_and_nothing_compiles_again():
    agent = small_agent(learning_rate=bp.Schedule(start=0.01, end=0, steps=4 * ROUND)).fit(BARS, ROUND)
    agent.fit(BARS[:60], ROUND).fit(BARS[:50], ROUND)
    trainer = agent._state.trainer
    assert trainer.position.envs.bar.max() < 50
    assert len(trainer.rollout.compiled._ready) == len(trainer.learner._updates._compiled._ready) == 1
    assert list(agent.learning_curve["learning_rate"]) == pytest.approx([0.01, 0.0075, 0.005])


@pytest.mark.filterwarnings("error::btprep.BtprepWarning")
def test_callbacks_and_tensorboard_see_every_round_and_the_graph_is_named(tmp_path):
    seen = []
    agent = small_agent(bp.RecurrentPolicy()).fit(BARS, 2 * ROUND, callbacks=[seen.append], logs=tmp_path)
    assert [(progress.steps, progress.goal) for progress in seen] == [(32, 64), (64, 64)]
    assert [progress.metrics["loss"] for progress in seen] == list(agent.learning_curve["loss"])
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Tensors("training/reward")] == [32, 64]
    scopes = {part for node in events.Graph().node for part in node.name.split("/")}
    assert {"bars", "time", "account", "memory", "features", "encoder", "core", "head"} <= scopes


def test_an_interrupt_in_mid_round_undoes_that_round_only(six_rounds):
    agent = small_agent().fit(BARS, 3 * ROUND)
    learner = agent._state.trainer.learner

    def learn_then_interrupt(*arguments):
        del learner.learn
        learner.learn(*arguments)
        raise KeyboardInterrupt

    learner.learn = learn_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        agent.fit(BARS, 3 * ROUND)
    assert agent.steps == 3 * ROUND
    np.testing.assert_array_equal(weights_of(agent.fit(BARS, 3 * ROUND)), weights_of(six_rounds))


def test_ctrl_c_does_not_wait_for_the_compiler():
    release, finished = threading.Event(), threading.Event()

    class SlowToCompile(CausalConv):
        def encode_series(self, series):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(60)
            finished.set()
            raise RuntimeError("nobody is waiting for this")

    with pytest.raises(KeyboardInterrupt):
        small_agent(small_policy(encoder=SlowToCompile(5))).fit(BARS, ROUND)
    assert not finished.is_set()
    release.set()
    while any(thread.name == "btprep-compile" for thread in threading.enumerate()):
        time.sleep(0.01)


def test_a_loss_that_stops_being_finite_keeps_the_last_good_weights():
    agent, good = small_agent(learning_rate=bp.Schedule(start=0.01, end=1e36, steps=ROUND)), []
    with pytest.raises(bp.TrainingError, match="Lower the learning rate"):
        agent.fit(BARS, 9 * ROUND, callbacks=[lambda _: good.append(weights_of(agent))])
    assert agent.steps == len(good) * ROUND > 0
    np.testing.assert_array_equal(weights_of(agent), good[-1])


def test_bars_that_need_mending_are_read_once():
    with mock.patch("btprep.data.bars.read_bars", wraps=bp.read_bars) as read:
        small_agent().fit(BARS.rename(columns=str.title), 0)
    assert read.call_count == 1


def with_close(value):
    return BARS.assign(close=BARS.close.mask(BARS.index == pd.Timestamp("2020-01-01 01:00"), value))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: small_agent().fit(BARS[:40]), "needs 41 bars"),
        (lambda: small_agent().fit(with_close(np.nan)), "01:00"),
        (lambda: small_agent().fit(with_close(-3)), "01:00"),
        (lambda: small_agent(small_policy(features=["close ** 30"])).fit(BARS), "too large for a network"),
        (lambda: small_agent().fit(BARS, steps=-1), "steps is -1"),
        (lambda: small_agent().fit(BARS, callbacks=print), "a list of functions"),
        (lambda: small_agent(seed=1.5), "seed is 1.5"),
        (lambda: small_agent(minibatches=5), "envs is 4"),
        (lambda: bp.Agent(market={"fee": 0}), "a btprep.Market"),
        (lambda: bp.Agent(algorithm="direct"), r"as in algorithm=btprep.Direct\(\)"),
        (lambda: bp.Agent("close > open"), r"as in policy=btprep.Rule\("),
        (lambda: bp.Agent(None, BARS), "a btprep.Market"),
        (lambda: small_agent(workers=bp.Workers(envs=10**10)).fit(BARS), "fewer environments"),
        (lambda: small_agent(small_policy(units=[10**6])).fit(BARS), "fewer units"),
        (lambda: small_agent(small_policy(encoder=CausalConv(5, filters=10**6))).fit(BARS), "filters"),
        (lambda: small_agent().save("never-written"), "Call fit first"),
        (lambda: bp.Agent(small_agent().fit(BARS, 0).policy, bp.Market(positions=[0, 1])).fit(BARS), "for 3 positions"),
        (
            lambda: (
                small_agent(small_policy(features=["x"])).fit(BARS.assign(x=np.sin(BARS.close * 99)), 0).backtest(BARS)
            ),
            "'x'",
        ),
    ],
)
def test_a_mistake_gets_one_clear_error(attempt, message):
    with pytest.raises(bp.BtprepError, match=message):
        attempt()


def test_another_tensorflow_thread_count_is_a_warning_once_tensorflow_has_started(six_rounds):
    with pytest.warns(bp.BtprepWarning, match="TF_NUM_INTRAOP_THREADS=977"):
        small_agent(workers=bp.Workers(envs=4, tensorflow_threads=977)).fit(BARS, 0)


def test_a_second_fit_at_the_same_time_is_refused_and_the_first_counts_as_usual():
    agent, refusals = small_agent(), []

    def meanwhile(_):
        with ThreadPoolExecutor() as threads:
            refusals.append(threads.submit(agent.fit, BARS, ROUND).exception())

    assert agent.fit(BARS, 2 * ROUND, callbacks=[meanwhile]).fit(BARS, ROUND).steps == 3 * ROUND
    assert [(type(x), "being trained already" in str(x)) for x in refusals] == [(bp.RunError, True)] * 2


def test_logs_that_cannot_be_written_are_a_run_error_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bp.RunError, match=r"Cannot write the logs in .*file"):
        (agent := small_agent()).fit(BARS, ROUND, logs=tmp_path / "file" / "logs")
    assert agent.steps == 0
