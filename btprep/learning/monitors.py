"""Callbacks that show training as it goes: a progress bar, and TensorBoard logs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from btprep._runtime.progress import open_bar
from btprep.errors import RunError
from btprep.learning.trainer import Callback, Progress
from btprep.strategies.policies import Policy

SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def progress_bar(done: int, goal: int) -> Iterator[Callback]:
    """Yield a callback that shows progress on standard error.

    If standard error is not a terminal, plain lines are printed: two for a short fit, and ten at most.
    """
    tenths_logged, quiet_until = 0, 0.0
    with open_bar("compiling", done, goal) as update:

        def show(progress: Progress) -> None:
            nonlocal tenths_logged, quiet_until
            tenths = 10 * (progress.steps - done) // (goal - done)
            if log := tenths > tenths_logged and (tenths == 10 or time.monotonic() >= quiet_until):
                tenths_logged, quiet_until = tenths, time.monotonic() + SECONDS_BETWEEN_LINES
            update(progress.steps, _describe(progress), log)

        yield show


@contextmanager
def open_ended_bar(done: int) -> Iterator[Callback]:
    """Yield a progress callback for `Direct`, which has no known end. Without a terminal, it prints lines."""
    quiet_until = 0.0
    with open_bar("compiling", done, None) as update:

        def show(progress: Progress) -> None:
            nonlocal quiet_until
            if log := progress.steps == progress.goal or time.monotonic() >= quiet_until:
                quiet_until = time.monotonic() + SECONDS_BETWEEN_LINES
            text = "{steps:,} steps  held-out Sharpe ratio {held_out_sharpe:.2f}  t = {held_out_t:.1f}"
            update(progress.steps, text.format(**progress.metrics), log)

        yield show


@contextmanager
def tensorboard_logs(folder: Path, policy: Policy) -> Iterator[Callback]:
    """Write the model's graph for TensorBoard, and yield a callback that writes each round's metrics."""
    with _writing(folder):
        writer = tf.summary.create_file_writer(str(folder))

    def log(progress: Progress) -> None:
        with _writing(folder), writer.as_default(step=progress.steps):
            for name, value in progress.metrics.items():
                if name != "steps" and not math.isnan(value):
                    tf.summary.scalar(f"training/{name}", value)

    try:
        graph = _graph_of(policy)
        with _writing(folder), writer.as_default():
            tf.summary.graph(graph)
        yield log
    finally:
        with _writing(folder):
            writer.close()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        cause = error.message.rpartition("}} ")[2].partition(" [Op:")[0].strip()
        raise RunError(f"Cannot write the logs in {folder}: {cause}. Choose another place, or make room.") from error


def _describe(progress: Progress) -> str:
    speed, reward = progress.metrics["steps_per_second"], _describe_reward(progress.metrics)
    return f"{progress.steps:,}/{progress.goal:,} steps  {speed:,.0f} steps/s  {reward}"


def _describe_reward(metrics: dict[str, float]) -> str:
    if "traded" in metrics:
        return f"reward {1e4 * metrics['reward']:+.2f} bp a step"
    if math.isnan(metrics.get("episode_return", math.nan)):
        return f"reward {metrics['reward']:+.3g} a step"
    return f"reward {metrics['episode_return']:+.4g} an episode"


def _graph_of(policy: Policy) -> tf.Graph:
    specs = policy.input_specs(bars=policy.warmup + 1, steps=1)
    return tf.function(lambda inputs: policy(inputs), autograph=False).get_concrete_function(specs).graph
