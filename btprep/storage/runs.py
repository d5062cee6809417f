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
from pathlib import Path
from typing import Any

import keras
import numpy as np

from btprep._runtime.devices import ask_for_threads, tensorflow_threads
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
from btprep.learning.actor_learner import ACCOUNT
from btprep.learning.agent_state import AgentState
from btprep.learning.preparation import AgentSpec
from btprep.learning.registry import algorithm_from, algorithm_table
from btprep.learning.trainer import Arrays, prefixed, under
from btprep.learning.validation import Checkpoints, Validation
from btprep.learning.workers.pool import Workers
from btprep.market.upgrading import saved_market
from btprep.storage.folder import (
    AGENT_FILE,
    FORMAT,
    MANIFEST,
    digest_of,
    holds_run,
    manifest_in,
    reading,
    remove_side_files,
    write_timers,
)

ARRAYS = "training.npz"


def write_run(folder: Path, saved: AgentState, *, overwrite: bool = False) -> None:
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
        "bars": (schema := saved.schema_with_members()) and schema.model_dump(mode="json"),
        "learnt_from": [each.model_dump(mode="json") for each in policy.learnt_from],
        "trainable": [weight.trainable for weight in policy.weights],
    }
    arrays: dict[str, Any] = saved.current_trainer().state() if saved.trainer else {}
    arrays |= _validation_arrays(saved.validation)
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
    if saved.recording:
        write_timers(folder, saved.recording.summary())


def read_run(folder: Path, custom_objects: Mapping[str, Any]) -> AgentState:
    """Load a run from a copy of its file, in case training saves over it meanwhile."""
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
        spec = AgentSpec(policy, saved_market(manifest["market"], custom_objects), algorithm, workers, seed).checked()
        saved = AgentState(spec)
        if arrays:
            saved.current_trainer().restore(arrays)
        saved.schema = manifest["bars"] and DataSchema(**manifest["bars"])
        saved.validation, saved.own_files = _validation_from(arrays, len(policy.weights)), {digest_of(file.parent)}
        return saved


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
    """Return the manifest, and the arrays of training in the present format."""
    with zipfile.ZipFile(file) as archive:
        require_whole(archive)
        manifest = manifest_in(archive, folder)
        with archive.open(ARRAYS) as member:
            arrays = dict(np.load(member, allow_pickle=False))
    arrays.pop("allow_pickle", None)  # NumPy before 2.2 took that argument of `savez` for an array
    return manifest, _from_format_1(arrays) if manifest["format"] == 1 and arrays else arrays


def _from_format_1(arrays: Arrays) -> Arrays:
    """Add what the accounts of format 1 lacked: waiting orders, stops and running moments. Only ruin halted one."""
    size, ruined = arrays[ACCOUNT + "size"], arrays[ACCOUNT + "ruined"]
    zero = np.zeros_like(size)
    added = {"ordered": size, "barred": zero, "mean_return": zero, "mean_square": zero, "halted": ruined}
    return arrays | prefixed(ACCOUNT, added)


def _validation_arrays(validation: Validation) -> Arrays:
    fingerprint, returns, best = validation.checkpoints
    table = {"fingerprint": fingerprint, "steps": list(returns), "returns": list(returns.values())}
    return prefixed("validation.", table | {str(index): x for index, x in enumerate(best)}) if best else {}


def _validation_from(arrays: Arrays, weights: int) -> Validation:
    validation = Validation()
    if saved := under("validation.", arrays):
        returns = dict(zip(saved["steps"].tolist(), saved["returns"].tolist(), strict=True))
        best = [saved[str(index)] for index in range(weights)]
        validation.checkpoints = Checkpoints(saved["fingerprint"].item(), returns, best)
    return validation
