"""The saved form of an agent: one file in the run's folder, replaced whole at each save.

The file is the policy in Keras's format, a zip archive, with two more members: the agent's settings as JSON, and the
state of training as plain arrays. Nothing in it is code or names code to import, other than an installed entry point.
Every name of a key or an array is written out here, and none of them may change.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from btprep._runtime.compiling import ask_for_threads, tensorflow_threads
from btprep._runtime.files import FileKind, replacing, require_whole
from btprep._runtime.internals import layers_in
from btprep._runtime.locks import unless_locked
from btprep._runtime.plugins import find, names_offering
from btprep._runtime.randomness import keras_seeded
from btprep._version import __version__
from btprep.data.schema import DataFingerprint, DataSchema
from btprep.errors import ConfigError, RunError, first_cause
from btprep.layers.base import as_saved
from btprep.layers.saved_names import builtin_functions_in
from btprep.learning.direct.members import Member
from btprep.learning.direct.trainer import Checkpoint, DirectTrainer, Search
from btprep.learning.optimiser import OptimiserState
from btprep.learning.preparation import AgentSpec
from btprep.learning.registry import algorithm_from, algorithm_table
from btprep.learning.trainer import Trainer, TrainState
from btprep.learning.validation import Checkpoints, Validation
from btprep.learning.workers.actor import EnvState
from btprep.learning.workers.pool import Workers
from btprep.market.settings import market_from
from btprep.market.state import account_from_arrays, account_to_arrays
from btprep.storage.folder import (
    AGENT_FILE,
    FORMAT,
    MANIFEST,
    digest_of,
    holds_run,
    manifest_in,
    reading,
    remove_side_files,
)
from btprep.strategies.strategy import RolloutState

ARRAYS = "training.npz"
ENVS, STRATEGY, ACCOUNT = "position.envs.", "position.envs.traders.", "position.envs.traders.account."
SEARCH = "search."  # Direct's state
OF_MEMBER = "weights", "mean", "square", "updates", "smoothed"  # its optimiser's state, then its moving average
OF_CHECKPOINT = "weights", "score", "sharpe", "t", "gross_t"

Arrays = dict[str, np.ndarray]


class SavedAgent(NamedTuple):
    """All that a run holds of an agent."""

    spec: AgentSpec
    schema: DataSchema | None
    trainer: Trainer | DirectTrainer | None
    validation: Validation
    own_files: set[str]  # the digests of the files that it was loaded from or saved as; saving adds one


def write_run(folder: Path, saved: SavedAgent, *, overwrite: bool = False) -> None:
    """Save an agent. Unless told to overwrite, it replaces only a file that this agent wrote or was loaded from."""
    policy, market, algorithm, workers, seed = saved.spec
    threads = workers.tensorflow_threads or tensorflow_threads()
    manifest = {
        "format": FORMAT,
        "btprep": __version__,
        "entry_points": names_offering(map(type, [*layers_in(policy), algorithm])),
        "seed": seed,
        "market": market.model_dump(mode="json"),
        "algorithm": algorithm_table(algorithm),
        "workers": workers.model_dump(mode="json") | {"tensorflow_threads": threads},
        "bars": saved.schema and saved.schema.model_dump(mode="json"),
        "learnt_from": [each.model_dump(mode="json") for each in policy.learnt_from],
        "trainable": [weight.trainable for weight in policy.weights],
    }
    arrays = (_trainer_arrays(saved.trainer) if saved.trainer else {}) | _validation_arrays(saved.validation)
    own = FileKind("this agent's run", lambda _: digest_of(folder) in saved.own_files)
    of_another = overwrite and holds_run(folder) and not own.recognises(folder)
    with unless_locked(folder), replacing(folder / AGENT_FILE, own, overwrite=overwrite) as draft:
        policy.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(MANIFEST, json.dumps(manifest, indent=2))
            with archive.open(ARRAYS, "w", force_zip64=True) as member:
                np.savez(member, **arrays)
        saved.own_files.add(digest_of(draft.parent))  # before the file is in place, or Ctrl-C could disown it
    if of_another:
        remove_side_files(folder)


def read_run(folder: Path, custom_objects: Mapping[str, Any]) -> SavedAgent:
    """The run as it stands now, even if training saves over it meanwhile."""
    with reading(folder), tempfile.TemporaryDirectory() as scratch:
        file = Path(shutil.copyfile(folder / AGENT_FILE, Path(scratch, AGENT_FILE)))
        manifest, arrays = _read_members(file, folder)
        workers, seed = Workers(**manifest["workers"]), manifest["seed"]
        ask_for_threads(workers.tensorflow_threads)  # before loading, which starts TensorFlow
        offered = [find(role, name, {}) for role, names in manifest["entry_points"].items() for name in names]
        known = {keras.saving.get_registered_name(kind): kind for kind in offered} | dict(custom_objects)
        try:
            with keras_seeded(seed), as_saved(_builtin_functions(file), others_are_own=False):
                policy = keras.saving.load_model(file, custom_objects=known, compile=False, safe_mode=True)
        except (TypeError, ValueError) as error:
            raise _needs_code(f"The policy in {folder} cannot be rebuilt. {first_cause(error)}") from error
        try:
            algorithm = algorithm_from(manifest["algorithm"], known)
        except ConfigError as error:
            raise _needs_code(f"The learner in {folder} cannot be rebuilt. {first_cause(error)}") from error
        for weight, trainable in zip(policy.weights, manifest["trainable"], strict=True):
            weight.trainable = trainable
        policy.learnt_from = tuple(DataFingerprint(**each) for each in manifest.get("learnt_from", ()))
        spec = AgentSpec(policy, market_from(manifest["market"], custom_objects), algorithm, workers, seed).checked()
        trainer = _restored(spec.new_trainer(), arrays) if arrays else None
        schema = manifest["bars"] and DataSchema(**manifest["bars"])
        validation = _validation_from(arrays, len(policy.weights))
        return SavedAgent(spec, schema, trainer, validation, {digest_of(file.parent)})


def _builtin_functions(file: Path) -> set[str]:
    """List the names that meant btprep's own layers in the saved policy.

    A policy checks its expressions when it is made, which is before it is given its own list of those.
    """
    found: set[str] = set()

    def note(config: dict[str, Any]) -> dict[str, Any]:
        if "plans" in config:  # a policy's build config
            found.update(builtin_functions_in(config))
        return config

    with zipfile.ZipFile(file) as archive:
        json.loads(archive.read("config.json"), object_hook=note)
    return found


def _needs_code(problem: str) -> RunError:
    return RunError(
        f"{problem} No code is taken from a run: if it has a class of your own, pass that as "
        "btprep.load(path, custom_objects={'Name': Name}), or give the command its file with --code."
    )


def _read_members(file: Path, folder: Path) -> tuple[dict[str, Any], Arrays]:
    """The manifest, and the arrays in the present format."""
    with zipfile.ZipFile(file) as archive:
        require_whole(archive)
        manifest = manifest_in(archive, folder)
        with archive.open(ARRAYS) as member:
            arrays = dict(np.load(member, allow_pickle=False))
    arrays.pop("allow_pickle", None)  # NumPy before 2.2 took that argument of `savez` for an array
    return manifest, _from_format_1(arrays) if manifest["format"] == 1 and arrays else arrays


def _from_format_1(arrays: Arrays) -> Arrays:
    """Its accounts had no waiting orders, stops or running moments, and ruin was all that could halt one."""
    size, ruined = arrays[ACCOUNT + "size"], arrays[ACCOUNT + "ruined"]
    zero = np.zeros_like(size)
    added = {"ordered": size, "barred": zero, "mean_return": zero, "mean_square": zero, "halted": ruined}
    return arrays | _prefixed(ACCOUNT, added)


def _trainer_arrays(trainer: Trainer | DirectTrainer) -> Arrays:
    curve = {name: [row.get(name, np.nan) for row in trainer.curve] for name in dict.fromkeys(chain(*trainer.curve))}
    own = _search_arrays(trainer.search) if isinstance(trainer, DirectTrainer) else _learner_arrays(trainer)
    return own | _prefixed("curve.", curve)


def _restored(trainer: Trainer | DirectTrainer, arrays: Arrays) -> Trainer | DirectTrainer:
    if isinstance(trainer, DirectTrainer):
        trainer.search = _search_from(_under(SEARCH, arrays))
    else:
        _restore_learner(trainer, arrays)
    curve = {name: x.tolist() for name, x in _under("curve.", arrays).items()}
    trainer.curve = [dict(zip(curve, row, strict=True)) for row in zip(*curve.values(), strict=True)]
    return trainer


def _search_arrays(search: Search | None) -> Arrays:
    if search is None:
        return {}
    members = zip(*([*member.optimiser, member.smoothed] for member in search.members), strict=True)
    counts = {"fingerprint": search.fingerprint, "updates": search.updates, "stale": search.stale}
    arrays = counts | {"start": search.start} | _prefixed("members.", dict(zip(OF_MEMBER, members, strict=True)))
    for name, checkpoint in {"best.": search.best, "kept.": search.kept}.items():
        arrays |= _prefixed(name, dict(zip(OF_CHECKPOINT, checkpoint, strict=True)))
    return _prefixed(SEARCH, arrays)


def _search_from(saved: Arrays) -> Search | None:
    if not saved:
        return None

    def checkpoint(prefix: str) -> Checkpoint:
        weights, *figures = (saved[prefix + name] for name in OF_CHECKPOINT)
        return Checkpoint(weights, *map(float, figures))

    rows = zip(*(saved[f"members.{name}"] for name in OF_MEMBER), strict=True)
    members = [Member(OptimiserState(*row[:-1]), row[-1]) for row in rows]
    fingerprint, updates, stale = (saved[name].item() for name in ("fingerprint", "updates", "stale"))
    return Search(fingerprint, saved["start"], members, updates, checkpoint("best."), checkpoint("kept."), stale)


def _learner_arrays(trainer: Trainer) -> Arrays:
    state, replay = trainer.state, trainer.learner.replay
    counts = {"steps": state.steps, "rounds": state.rounds, "fingerprint": state.fingerprint}
    arrays = {
        **_prefixed("position.", counts),
        **{f"learner.{index}": variable.numpy() for index, variable in enumerate(trainer.learner.variables)},
        **_prefixed("replay.", {} if replay is None else replay.to_arrays()),
    }
    if envs := state.envs:  # environments that are stepped in Python leave nothing
        arrays |= _prefixed(ENVS, {"bar": envs.bar, "moving": envs.moving})
        arrays |= account_to_arrays(envs.state.account, ACCOUNT) | _prefixed(STRATEGY, envs.state.strategy)
    return arrays


def _restore_learner(trainer: Trainer, arrays: Arrays) -> None:
    steps, rounds, fingerprint = (arrays[f"position.{name}"].item() for name in ("steps", "rounds", "fingerprint"))
    trainer.state = TrainState(
        steps, rounds, _envs_from(trainer, arrays) if ENVS + "bar" in arrays else (), fingerprint
    )
    for index, variable in enumerate(trainer.learner.variables):
        variable.assign(arrays[f"learner.{index}"])
    if trainer.learner.replay is not None:
        trainer.learner.replay.restore(_under("replay.", arrays))


def _envs_from(trainer: Trainer, arrays: Arrays) -> EnvState:
    blank = trainer.rollout.strategy.initial_state(1, 1)
    state = RolloutState(account_from_arrays(arrays, ACCOUNT), {name: arrays[STRATEGY + name] for name in blank})
    return EnvState(arrays[ENVS + "bar"], arrays[ENVS + "moving"], state)


def _validation_arrays(validation: Validation) -> Arrays:
    fingerprint, returns, best = validation.checkpoints
    table = {"fingerprint": fingerprint, "steps": list(returns), "returns": list(returns.values())}
    return _prefixed("validation.", table | {str(index): x for index, x in enumerate(best)}) if best else {}


def _validation_from(arrays: Arrays, weights: int) -> Validation:
    validation = Validation()
    if saved := _under("validation.", arrays):
        returns = dict(zip(saved["steps"].tolist(), saved["returns"].tolist(), strict=True))
        best = [saved[str(index)] for index in range(weights)]
        validation.checkpoints = Checkpoints(saved["fingerprint"].item(), returns, best)
    return validation


def _prefixed(prefix: str, values: Mapping[str, Any]) -> Arrays:
    return {prefix + name: np.asarray(x) for name, x in values.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
