"""An agent as a run: what goes into the manifest and the arrays, and how it comes back."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime import compiling
from btprep._runtime.compiling import tensorflow_threads
from btprep._runtime.graphs import Nest
from btprep._runtime.randomness import keras_seeded
from btprep.data.schema import DataFingerprint, DataSchema
from btprep.learning.choice import algorithm_from
from btprep.learning.preparation import AgentSpec
from btprep.learning.trainer import Trainer
from btprep.learning.validation import Validation
from btprep.learning.workers.actor import EnvState
from btprep.learning.workers.pool import Workers
from btprep.market.settings import market_from
from btprep.storage.folder import open_run, write_run


class SavedAgent(NamedTuple):
    parts: AgentSpec
    schema: DataSchema | None
    trainer: Trainer | None
    validation: Validation

    def write(self, folder: Path) -> None:
        policy, market, algorithm, workers, seed = self.parts
        thread_count = workers.tensorflow_threads or tensorflow_threads()
        manifest = {
            "seed": seed,
            "market": market.model_dump(mode="json"),
            "algorithm": algorithm.model_dump(mode="json"),
            "workers": workers.model_dump(mode="json") | {"tensorflow_threads": thread_count},
            "bars": self.schema and self.schema.model_dump(mode="json"),
            "learnt_from": [sketch.model_dump(mode="json") for sketch in policy.learnt_from],
            "trainable": [weight.trainable for weight in policy.weights],
        }
        arrays = to_arrays(self.trainer) if self.trainer else {}
        write_run(folder, policy, manifest, arrays | self.validation.to_arrays())

    @classmethod
    def read(cls, folder: Path, custom_objects: Mapping[str, Any]) -> "SavedAgent":
        with open_run(folder) as run:
            saved = run.manifest
            workers = Workers(**saved["workers"])
            compiling.ask_for_threads(workers.tensorflow_threads)  # before loading, which starts TensorFlow
            with keras_seeded(saved["seed"]):
                policy = run.load_policy(custom_objects)
            for weight, trainable in zip(policy.weights, saved["trainable"], strict=True):
                weight.trainable = trainable
            policy.learnt_from = tuple(DataFingerprint(**sketch) for sketch in saved.get("learnt_from", ()))
            market, algorithm = market_from(saved["market"], custom_objects), algorithm_from(saved["algorithm"])
            parts = AgentSpec(policy, market, algorithm, workers, saved["seed"]).checked()
            trainer = Trainer(*parts) if run.arrays else None
            if trainer:
                restore(trainer, run.arrays)
            schema = saved["bars"] and DataSchema(**saved["bars"])
            return cls(parts, schema, trainer, Validation.from_arrays(run.arrays, len(policy.weights)))


def to_arrays(trainer: Trainer) -> dict[str, np.ndarray]:
    columns, replay = dict.fromkeys(chain(*trainer.curve)), trainer.learner.replay
    return {
        **{name: np.asarray(value) for name, value in _leaves("position", trainer.position)},
        **{f"learner.{index}": variable.numpy() for index, variable in enumerate(trainer.learner.variables)},
        **{f"curve.{name}": np.array([row.get(name, np.nan) for row in trainer.curve]) for name in columns},
        **{f"replay.{name}": x for name, x in ({} if replay is None else replay.to_arrays()).items()},
    }


def restore(trainer: Trainer, arrays: Mapping[str, np.ndarray]) -> None:
    if "position.envs.bar" in arrays:
        envs = EnvState.unplaced(trainer.rollout, len(arrays["position.envs.bar"]))
        trainer.position = trainer.position._replace(envs=envs)
    values = [
        _of_each_env(arrays[name], blank) if isinstance(blank, np.ndarray) else arrays[name].item()
        for name, blank in _leaves("position", trainer.position)
    ]
    trainer.position = tf.nest.pack_sequence_as(trainer.position, values)
    for index, variable in enumerate(trainer.learner.variables):
        variable.assign(arrays[f"learner.{index}"])
    if trainer.learner.replay is not None:
        trainer.learner.replay.restore(_under("replay.", arrays))
    curve = {name: x.tolist() for name, x in _under("curve.", arrays).items()}
    trainer.curve = [dict(zip(curve, row, strict=True)) for row in zip(*curve.values(), strict=True)]


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _of_each_env(saved: np.ndarray, blank: np.ndarray) -> np.ndarray:
    """The count of assets is that of the bars last trained on, so only the other axes are known."""
    return saved.reshape(len(blank), *saved.shape[1:2], *blank.shape[2:])


def _leaves(name: str, nest: Nest) -> Iterator[tuple[str, Nest]]:
    if hasattr(nest, "_asdict"):
        for field, value in nest._asdict().items():
            yield from _leaves(f"{name}.{field}", value)
    elif tf.nest.flatten(nest):  # environments that are stepped in Python leave nothing
        yield name, nest
