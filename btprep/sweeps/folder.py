"""A sweep's folder: what was asked, and a file for each trial that has ended. Every write is atomic."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from btprep import __version__
from btprep._runtime.files import replacing
from btprep.errors import RunError
from btprep.sweeps import trials
from btprep.sweeps.plans import Trial

FORMAT = 1
PLAN, TRIALS, SUMMARY, REPORT = "sweep.json", "trials", "summary.json", "report.html"
DIFFERENCES = {"warm_start": "starting weights", "config": "config keys", "code": "code, or values that it uses"}

Part = TypeVar("Part")


class SweepFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """It writes nothing yet, and refuses a folder that holds anything but the sweep of this `identity`."""
        self.path, self._identity = path, identity
        self.begun = (path / PLAN).exists()
        if self.begun:
            self._require_the_same(self._read_plan())
        elif taken := [x for x in (path / TRIALS, path / SUMMARY, path / REPORT) if x.exists()]:
            raise RunError(f"{taken[0]} is not a sweep's, as there is no {PLAN} beside it. Choose another folder.")

    def begin(self) -> None:
        self.write_json(PLAN, {"format": FORMAT, "btprep": __version__, **self._identity})

    def write_json(self, name: str, content: object) -> None:
        with replacing(self.path / name) as draft:
            draft.write_text(json.dumps(content, indent=2), encoding="utf-8")

    def keep(self, trial: Trial, outcome: bytes) -> None:
        with replacing(self._file(trial)) as draft:
            draft.write_bytes(outcome)

    def has_finished(self, trial: Trial) -> bool:
        """One that failed has not, since what it lacked may be there now."""
        return self._file(trial).exists() and self.record(trial).error is None

    def record(self, trial: Trial) -> trials.Record:
        return self._read(trial, trials.read_record)

    def results(self, trial: Trial) -> trials.Results:
        return self._read(trial, trials.read_results)

    def weights(self, trial: Trial) -> list[np.ndarray]:
        return self._read(trial, trials.read_weights)

    def _file(self, trial: Trial) -> Path:
        return self.path / TRIALS / f"fold{trial.fold}-seed{trial.seed}-setting{trial.setting}.zip"

    def _read(self, trial: Trial, reader: Callable[[zipfile.ZipFile], Part]) -> Part:
        try:
            with zipfile.ZipFile(self._file(trial)) as archive:
                return reader(archive)
        except (OSError, EOFError, zipfile.BadZipFile, AttributeError, KeyError, TypeError, ValueError) as error:
            raise RunError(
                f"Cannot read {self._file(trial)}: {error}. Delete it, and that trial runs again."
            ) from error

    def _read_plan(self) -> dict[str, Any]:
        try:
            saved = json.loads((self.path / PLAN).read_bytes())
            if saved["format"] > FORMAT:
                raise RunError(f"The sweep in {self.path} was written by a newer btprep. Upgrade to resume it.")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise RunError(f"Cannot read {self.path / PLAN}: {error}. Choose another folder.") from error
        return saved

    def _require_the_same(self, saved: dict[str, Any]) -> None:
        if differing := [key for key, value in self._identity.items() if saved.get(key) != value]:
            raise RunError(
                f"{self.path} holds a different sweep, with other {DIFFERENCES.get(differing[0], differing[0])}. "
                f"To resume it, ask for the same as before, which its {PLAN} shows. Otherwise choose another folder."
            )
