"""The saved form of an agent: one file in the run's folder, replaced whole at each save.

The file is the policy in Keras's format, a zip archive, with two more members: the agent's settings as JSON, and the
state of training as plain arrays. Nothing in it is code or names code to import, other than an installed entry point.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from btprep import __version__
from btprep._runtime.files import replacing
from btprep._runtime.plugins import find, names_offering
from btprep.errors import RunError

if TYPE_CHECKING:
    import keras

FORMAT = 2
AGENT_FILE, MANIFEST, ARRAYS = "agent.keras", "btprep.json", "training.npz"
TIMERS_FILE = "timers.json"


def holds_run(folder: Path) -> bool:
    return (folder / AGENT_FILE).is_file()


def require_run(folder: Path) -> None:
    if not holds_run(folder):
        raise RunError(
            f"There is no run in {folder}: it has no {AGENT_FILE}. Give the folder that the agent was saved to."
        )


def write_run(folder: Path, policy: "keras.Model", manifest: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    plugins = names_offering(type(layer) for layer in policy._flatten_layers())
    header = {"format": FORMAT, "btprep": __version__, "entry_points": plugins}
    with replacing(folder / AGENT_FILE) as draft:
        policy.save(draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(MANIFEST, json.dumps(header | dict(manifest), indent=2))
            with archive.open(ARRAYS, "w", force_zip64=True) as member:
                np.savez(member, **arrays)


def write_timers(folder: Path, summary: Mapping[str, Any]) -> None:
    with replacing(folder / TIMERS_FILE) as draft:
        draft.write_text(json.dumps(summary, indent=2), encoding="utf-8")


class SavedRun:
    def __init__(self, file: Path, folder: Path) -> None:
        self._file, self._folder = file, folder
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            self.manifest = _manifest_in(archive, folder)
            with archive.open(ARRAYS) as member:
                self.arrays: dict[str, np.ndarray] = dict(np.load(member, allow_pickle=False))
        if self.manifest["format"] == 1 and self.arrays:
            self.arrays = _from_format_1(self.arrays)

    def load_policy(self, custom_objects: Mapping[str, Any]) -> "keras.Model":
        import keras  # here, so that a missing run is reported without waiting for TensorFlow

        classes = [find(role, name, {}) for role, names in self.manifest["entry_points"].items() for name in names]
        offered = {keras.saving.get_registered_name(kind): kind for kind in classes}
        known = offered | dict(custom_objects)
        try:
            return keras.saving.load_model(self._file, custom_objects=known, compile=False, safe_mode=True)
        except (TypeError, ValueError) as error:
            raise RunError(
                f"The policy in {self._folder} cannot be rebuilt. {first_cause(error)} No code is taken from a run: "
                "if it has a class of your own, pass that as btprep.load(path, custom_objects={'Name': Name}), or "
                "give the command its file with --code."
            ) from error


@contextmanager
def open_run(folder: Path) -> Iterator[SavedRun]:
    """The run as it stands now, even if training saves over it meanwhile. A fault in the block counts as damage."""
    with _reading(folder), tempfile.TemporaryDirectory() as scratch:
        yield SavedRun(Path(shutil.copyfile(folder / AGENT_FILE, Path(scratch, AGENT_FILE))), folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    with _reading(folder), zipfile.ZipFile(folder / AGENT_FILE) as archive:
        return _manifest_in(archive, folder)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    require_run(folder)
    try:
        yield
    except (OSError, EOFError, zipfile.BadZipFile, AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"Cannot read the run in {folder}: {error}") from error


def _manifest_in(archive: zipfile.ZipFile, folder: Path) -> dict[str, Any]:
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["format"] > FORMAT:
        raise RunError(
            f"The run in {folder} has format {manifest['format']}, but this btprep reads up to {FORMAT}. "
            f"Upgrade to btprep {manifest['btprep']} or later."
        )
    return manifest


def _from_format_1(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Its accounts had no waiting orders, stops or running moments, and ruin was all that could halt one."""
    account = "position.envs.traders.account."
    size, ruined = arrays[account + "size"], arrays[account + "ruined"]
    zero = np.zeros_like(size)
    added = {"ordered": size, "barred": zero, "mean_return": zero, "mean_square": zero, "halted": ruined}
    return arrays | {account + name: values for name, values in added.items()}


def first_cause(error: BaseException) -> str:
    """Keras wraps an error once for each layer around it, with a page of config each time."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error).strip().replace("\n", " ").partition(". ")[0][:300].rstrip(".") + "."
