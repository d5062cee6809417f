"""An agent as a run: what goes into the manifest and the arrays, and how it comes back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from btprep.algorithms.choice import algorithm_from
from btprep.compiling import tensorflow_threads
from btprep.market.settings import market_from
from btprep.runs import open_run, write_run
from btprep.training import state, threads
from btprep.training.familiar import Familiar
from btprep.training.parts import Parts
from btprep.training.seeding import keras_seeded
from btprep.training.sketches import Sketch
from btprep.training.trainer import Trainer
from btprep.training.validation import Validation
from btprep.workers import Workers


class SavedAgent(NamedTuple):
    parts: Parts
    familiar: Familiar | None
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
            "bars": self.familiar and self.familiar.model_dump(mode="json"),
            "learnt_from": [sketch.model_dump(mode="json") for sketch in policy.learnt_from],
            "trainable": [weight.trainable for weight in policy.weights],
        }
        arrays = state.to_arrays(self.trainer) if self.trainer else {}
        write_run(folder, policy, manifest, arrays | self.validation.to_arrays())

    @classmethod
    def read(cls, folder: Path, custom_objects: Mapping[str, Any]) -> "SavedAgent":
        with open_run(folder) as run:
            saved = run.manifest
            workers = Workers(**saved["workers"])
            threads.ask_for_threads(workers.tensorflow_threads)  # before loading, which starts TensorFlow
            with keras_seeded(saved["seed"]):
                policy = run.load_policy(custom_objects)
            for weight, trainable in zip(policy.weights, saved["trainable"], strict=True):
                weight.trainable = trainable
            policy.learnt_from = tuple(Sketch(**sketch) for sketch in saved.get("learnt_from", ()))
            market, algorithm = market_from(saved["market"], custom_objects), algorithm_from(saved["algorithm"])
            parts = Parts(policy, market, algorithm, workers, saved["seed"]).checked()
            trainer = Trainer(*parts) if run.arrays else None
            if trainer:
                state.restore(trainer, run.arrays)
            familiar = saved["bars"] and Familiar(**saved["bars"])
            return cls(parts, familiar, trainer, Validation.from_arrays(run.arrays, len(policy.weights)))
