"""However a round is cut into shards and calls, it takes the steps of one plain update after another."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import btprep as bp
from btprep.learning import optimiser
from btprep.learning.optimiser import EPSILON, Adam, Updates, shard_count, weighted_means
from tests.helpers import BARS, small_policy, weights_of

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 5, 3)).astype("float32"), RNG.normal(size=(24, 5)).astype("float32")
COUNTED = (RNG.random((24, 5)) < np.linspace(-0.5, 1, 24)[:, None]).astype("float32")  # none in the first eight
RATES = {"learning_rate": 0.1}
PICKS = [np.arange(16), np.arange(8, 24), RNG.permutation(24)[:12], np.arange(8), RNG.permutation(24)[:16]]


def linear_model():
    return keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(1, kernel_initializer="ones")])


def plainly():
    model, optimiser = linear_model(), keras.optimizers.Adam(0.1, epsilon=EPSILON)
    losses, worst = [], []
    for rows in PICKS:
        with tf.GradientTape() as tape:
            errors = (model(X[rows])[..., 0] - Y[rows]) ** 2
            losses.append(tf.reduce_sum(errors * COUNTED[rows]) / max(COUNTED[rows].sum(), 1))
        optimiser.apply(tape.gradient(losses[-1], model.trainable_weights), model.trainable_weights)
        worst.extend(np.max(errors, axis=1))
    return np.concatenate([x.ravel() for x in model.get_weights()]), losses, worst


@pytest.mark.parametrize(("cores", "seconds", "xla"), [(1, 60, False), (4, 60, True), (2, 0, False)])
def test_shards_with_unequal_counts_add_up_to_the_plain_update(monkeypatch, cores, seconds, xla):
    monkeypatch.setattr(optimiser, "LONGEST_CALL", seconds)
    model, sizes = linear_model(), set()

    def loss(sequences, _):
        x, y, counted = sequences
        sizes.add(x.shape[0])
        errors = (model(x)[..., 0] - y) ** 2
        return weighted_means({"loss": errors}, counted) | {"worst": tf.reduce_max(errors, axis=1)}

    run = Updates(Adam(model.trainable_weights, max_norm=1e9), loss, cores=cores, xla=xla)
    optimiser_state, terms = run(PICKS, (X, Y, COUNTED), RATES)
    assert sizes == {1: {16, 12, 8}, 2: {8, 6, 4}, 4: {4}}[cores]
    assert list(terms) == ["loss", "worst"]
    for ours, plain in zip((optimiser_state.weights, terms["loss"], terms["worst"]), plainly(), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("seconds", "calls"), [(6000, 2), (0, 3)])
def test_slow_updates_return_to_python_one_by_one(monkeypatch, seconds, calls):
    monkeypatch.setattr(optimiser, "LONGEST_CALL", seconds)
    model, made = linear_model(), []
    adam = Adam(model.trainable_weights, max_norm=1)
    run = Updates(adam, lambda x, _: weighted_means({"loss": model(x)}, tf.ones(1)), cores=1, xla=False)
    compiled, run._compiled = run._compiled, lambda *arguments: made.append(1) or compiled(*arguments)
    assert run([np.arange(4)] * 3, X, RATES)[0].updates == 3
    assert len(made) == calls


def test_shards_are_equal_and_never_tiny():
    assert [shard_count(sequences, cores=2) for sequences in (1, 7, 8, 9, 16, 48, 160, 2**20)] == [
        1,
        1,
        2,
        1,
        2,
        4,
        10,
        64,
    ]
    assert shard_count(160, cores=1) == 1
    assert [shard_count(sequences, cores=64) for sequences in (13, 16, 18, 256)] == [1, 4, 3, 64]


@pytest.mark.parametrize(
    "algorithm",
    [
        bp.PPO(unroll=8, epochs=2, minibatches=1),
        pytest.param(bp.VTrace(unroll=8, minibatches=2), marks=pytest.mark.slow),
        pytest.param(bp.DQN(unroll=8, batch_size=8), marks=pytest.mark.slow),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_an_agent_learns_the_same_on_one_core_and_on_two(monkeypatch, algorithm):
    def trained(cores):
        monkeypatch.setattr("btprep.learning.algorithm.cores", lambda: cores)
        return bp.Agent(small_policy(), bp.Market(episode_bars=5), algorithm, bp.Workers(envs=8)).fit(BARS, 128)

    one, two = trained(1), trained(2)
    np.testing.assert_allclose(weights_of(one), weights_of(two), atol=2e-5)
    curves = (agent.learning_curve.drop(columns="steps_per_second") for agent in (one, two))
    np.testing.assert_allclose(*curves, rtol=1e-3, atol=1e-6)


def test_it_runs_under_tensorflows_op_determinism():
    model = linear_model()
    adam = Adam(model.trainable_weights, max_norm=1)
    run = Updates(adam, lambda x, _: weighted_means({"loss": model(x)}, tf.ones(1)), cores=2, xla=True)
    tf.config.experimental.enable_op_determinism()
    try:
        assert run([np.arange(8)] * 3, X, RATES)[0].updates == 3
    finally:
        disable_op_determinism()
