"""A sweep's folder: what was asked, and a file for each trial that has ended. Every write is atomic.

A trial's file is a zip of JSON, Parquet and plain arrays, and holds no code. An agent that is kept is an ordinary run.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from btprep._runtime.files import DAMAGE, FileKind, json_with, replacing, zip_with
from btprep._version import __version__
from btprep.errors import RunError
from btprep.evaluation import Result
from btprep.evaluation.record import BacktestRecord
from btprep.market.settings import Market
from btprep.market.upgrading import saved_market
from btprep.storage.folder import AGENT_FILE, RUN, holds_run
from btprep.sweeps.plans import Trial

FORMAT = 3  # a result of an earlier format lacks some fields, which take their defaults
PLAN, TRIALS, AGENTS, SUMMARY, REPORT = "sweep.json", "trials", "agents", "summary.json", "report.html"
RECORD, LAYOUT, WEIGHTS = "trial.json", "results.json", "weights.npz"  # the members of a trial's zip
DIFFERENCES = {"warm_start": "starting weights", "config": "config keys", "code": "code, or values that it uses"}
JSON_FILE, TRIAL_FILE = FileKind("a sweep's JSON", json_with()), FileKind("a sweep's trial", zip_with(RECORD))

T = TypeVar("T")


@dataclass
class TrialRecord:
    """A trial's figures or error. The field names are the keys of trial.json, so they must not change.

    `validation` and `test` hold a backtest's figures, and `weights` is a digest of the trained ones.
    """

    steps: int = 0
    weights: str | None = None
    validation: dict[str, Any] | None = None
    test: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None


@dataclass
class TrialResult:
    """All that a trial leaves: its record, its backtests by symbol, and perhaps its weights."""

    record: TrialRecord = field(default_factory=TrialRecord)
    results: dict[str, Result] = field(default_factory=dict)
    """The backtests of the test period."""
    weights: list[np.ndarray] = field(default_factory=list)
    """Kept only if the next fold starts from them."""

    def to_bytes(self) -> bytes:
        """Pack the result as the trial's zip file."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(RECORD, json.dumps(dataclasses.asdict(self.record), indent=2))
            names = [x.name for x in dataclasses.fields(BacktestRecord)]
            layout = {
                symbol: {name: _store(getattr(result, name), f"{n}/{name}", archive) for name in names}
                for n, (symbol, result) in enumerate(self.results.items())
            }
            archive.writestr(LAYOUT, json.dumps(layout, indent=2))
            if self.weights:
                with archive.open(WEIGHTS, "w", force_zip64=True) as member:
                    np.savez(member, *self.weights)
        return buffer.getvalue()


class TrialFiles(NamedTuple):
    """The files that a worker sends back as bytes, since it may be on another machine."""

    result: bytes  # a `TrialResult`
    agent: bytes | None = None  # the file of the trial's saved run


class SweepFolder:
    """Reads and writes one sweep's folder.

    The constructor writes nothing, and refuses a folder that holds anything but the sweep of this `identity`.
    """

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self._identity = path, identity
        self.begun = (path / PLAN).exists()
        if self.begun:
            self._require_the_same(self._read_plan())
        elif taken := [path / name for name in (TRIALS, AGENTS, SUMMARY, REPORT) if (path / name).exists()]:
            raise RunError(f"{taken[0]} is not a sweep's, as there is no {PLAN} beside it. Choose another folder.")

    def begin(self) -> None:
        """Write what was asked, which marks the folder as this sweep's."""
        self.write_json(PLAN, {"format": FORMAT, "btprep": __version__, **self._identity})

    def write_json(self, name: str, content: object) -> None:
        with replacing(self.path / name, JSON_FILE) as draft:
            draft.write_text(json.dumps(content, indent=2), encoding="utf-8")

    def keep(self, trial: Trial, files: TrialFiles) -> None:
        """Save a trial. Its result goes last, as that marks it as done."""
        if files.agent:
            with replacing(self.run_of(trial) / AGENT_FILE, RUN) as draft:
                draft.write_bytes(files.agent)
        with replacing(self._file(trial), TRIAL_FILE) as draft:
            draft.write_bytes(files.result)

    def run_of(self, trial: Trial) -> Path:
        """Return the folder in which the trial's agent is kept, if it is."""
        return self.path / AGENTS / self._file(trial).stem

    def has_finished(self, trial: Trial, with_agent: bool) -> bool:
        """Return whether the trial ended without an error. One that failed runs again, as its cause may be gone."""
        ended = self._file(trial).exists() and self.record(trial).error is None
        return ended and (not with_agent or holds_run(self.run_of(trial)))

    def record(self, trial: Trial) -> TrialRecord:
        return self._read(trial, _read_record)

    def results(self, trial: Trial) -> dict[str, Result]:
        return self._read(trial, _read_results)

    def weights(self, trial: Trial) -> list[np.ndarray]:
        return self._read(trial, _read_weights)

    def _file(self, trial: Trial) -> Path:
        return self.path / TRIALS / f"fold{trial.fold}-seed{trial.seed}-setting{trial.setting}.zip"

    def _read(self, trial: Trial, reader: Callable[[zipfile.ZipFile], T]) -> T:
        try:
            with zipfile.ZipFile(self._file(trial)) as archive:
                return reader(archive)
        except DAMAGE as error:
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


def _read_record(archive: zipfile.ZipFile) -> TrialRecord:
    return TrialRecord(**json.loads(archive.read(RECORD)))


def _read_results(archive: zipfile.ZipFile) -> dict[str, Result]:
    return {symbol: _result_from(fields, archive) for symbol, fields in json.loads(archive.read(LAYOUT)).items()}


def _result_from(stored: dict[str, Any], archive: zipfile.ZipFile) -> Result:
    fields = {name: _restore(value, archive) for name, value in stored.items()}
    if "value" not in (trades := fields["trades"]):  # up to format 2, when a market had one multiplier and no fx
        multiplier = stored["market"]["market"].get("multiplier", 1.0)
        trades["value"] = trades["size"].abs() * trades["price"] * multiplier
    return Result(**fields)


def _read_weights(archive: zipfile.ZipFile) -> list[np.ndarray]:
    if WEIGHTS not in archive.namelist():
        return []
    with archive.open(WEIGHTS) as member:
        return list(np.load(member, allow_pickle=False).values())


def _store(value: Any, name: str, archive: zipfile.ZipFile) -> Any:
    """Return the value as JSON. A table is written to the archive, and its JSON names that member."""
    match value:
        case pd.DataFrame():
            archive.writestr(f"{name}.parquet", value.to_parquet(compression="zstd"))
            return {"table": f"{name}.parquet"}
        case pd.Series():
            return {"series": _store(value.to_frame(), name, archive)}
        case dict():
            return {"entries": value}
        case pd.Timestamp():
            return {"time": value.isoformat()}
        case pd.DatetimeIndex():
            return {"times": _store(pd.DataFrame({"time": value}), name, archive)}
        case Market():
            return {"market": value.model_dump(mode="json")}
    return value


def _restore(stored: Any, archive: zipfile.ZipFile) -> Any:
    """Undo `_store`."""
    match stored:
        case {"table": member}:
            return pd.read_parquet(io.BytesIO(archive.read(member)))
        case {"series": table}:
            return _restore(table, archive).iloc[:, 0]
        case {"entries": entries}:
            return entries
        case {"time": text}:
            return pd.Timestamp(text)
        case {"times": table}:
            return pd.DatetimeIndex(_restore(table, archive)["time"])
        case {"market": table}:
            return saved_market(table, code={})
    return stored
