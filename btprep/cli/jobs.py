"""A job is what `btprep train` was asked to do: its price files and its config.

It is kept in the run's folder, so that the run can be resumed, and so that other commands read bars as the run did.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pandas as pd

from btprep._runtime.files import replacing
from btprep._runtime.settings import Settings
from btprep.cli.terminal import say
from btprep.config import Config, Table, read_config
from btprep.data import ReadOptions, read_bars, synthetic
from btprep.data.instruments import Bars, all_times, as_instruments, count_bars, fingerprint, for_each
from btprep.data.io.format import Format
from btprep.data.io.reader import read_series
from btprep.data.names import PRICES
from btprep.data.splitting import read_cut, split, split_at, split_off_validation
from btprep.errors import ConfigError, DataError, RunError
from btprep.storage.folder import JOB, JOB_FILE, read_manifest, require_run
from btprep.timers import timer

if TYPE_CHECKING:
    from btprep.agent import Agent

FORMAT = 3
LOGS = "logs"
CHECKPOINT_SECONDS = 30
# The reading options that a run applies to any file: they say what bars mean, not how a file is laid out.
FOR_ANY_FILE = "adjusted", "timezone", "times_at_end", "utc_days", "resample", "all_symbols"
OLD_DEFAULTS = {"adjusted": False, "utc_days": True}  # of jobs up to format 2


class JobBars(NamedTuple):
    """A job's bars, split for training, validation and testing, and the formats in which its files were read."""

    training: Bars
    validation: Bars | None
    test: Bars
    history: Bars  # all the bars before the test
    formats: tuple[Format, ...]


class Job(Settings):
    """The files and config that `btprep train` was given. The field names are the keys of job.json."""

    files: tuple[str, ...]
    """Absolute paths or patterns; none for the built-in synthetic market."""
    config: Config
    fingerprint: str | None = None
    """A hash of the bars before the test, once they have been read."""
    formats: tuple[Format, ...] = ()
    """How the files were first read. They are read so again, unless their headers change."""
    vendor_scale: bool = False
    """The fingerprint is of prices on the adjusted close's own scale, as it was up to format 2."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        require_run(folder)
        try:
            saved = json.loads((folder / JOB_FILE).read_bytes())
            if (version := saved.pop("format")) > FORMAT:
                raise RunError(f"The job in {folder} was written by a newer btprep. Upgrade to resume it.")
            return cls(**saved if version == FORMAT else _from_format_2(saved))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(
                f"Cannot read {folder / JOB_FILE}: {error}. Without that file a run cannot resume, but it can trade, "
                "and --from can train on from its weights."
            ) from error

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read a run's job, if it has one. A run that was saved from Python has none."""
        return cls.read(folder) if (folder / JOB_FILE).exists() else None

    def write(self, folder: Path) -> None:
        with replacing(folder / JOB_FILE, JOB) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **self.model_dump(mode="json")}, indent=2), encoding="utf-8")

    def resumed(self, files: tuple[str, ...], asked: Config) -> Self:
        """Return the job to resume, perhaps with more steps or with its files moved. Other settings must agree."""
        given, saved = asked.model_dump(mode="json", exclude_unset=True), self.config.model_dump(mode="json")
        for key in sorted(given.keys() - {"steps", "test", "data"}):  # other bars show in the fingerprint
            if read_cut(given[key]) != read_cut(saved[key]):  # a flag is text, where a config may have a number
                raise ConfigError(
                    f"The run was started with {key} = {saved[key]!r}, so it cannot resume with {given[key]!r}. "
                    "Leave that out, or start a new run from its weights with --from."
                )
        given["data"] = self.config.data | asked.data
        return self.model_copy(update={"files": files or self.files, "config": Config(**saved | given)})

    def with_algorithm(self, name: str) -> Self:
        """Return the job with the named learner. Settings that only repeat another learner's defaults are dropped."""
        table = self.config.algorithm
        if table.get("name", name) != name:
            from btprep.learning.registry import without_defaults

            table = without_defaults(table)
        config = self.config.model_copy(update={"algorithm": table | {"name": name}})
        return self.model_copy(update={"config": config})

    def with_options_of(self, pretrained: Path) -> Self:
        """Return the job with the reading options of `pretrained`, apart from those that it sets itself."""
        market, options = read_manifest(pretrained)["market"], inherited_options(pretrained, list(self.files))
        data = options | ({"all_symbols": True} if _names_several(market) else {})
        if self.config.data.get("symbol") or self.config.data.get("join"):
            data.pop("all_symbols", None)
        return self.model_copy(update={"config": self.config.model_copy(update={"data": data | self.config.data})})

    def config_without_repeats(self, pretrained: Path) -> Config:
        """Return the config without its [policy] if that only repeats the `pretrained` run's own table."""
        repeated = (job := Job.find(pretrained)) and job.config.policy == self.config.policy
        return self.config.model_copy(update={"policy": {}}) if repeated else self.config

    @timer("reading data")
    def load_bars(self) -> JobBars:
        """Read the files, or make the synthetic market, and split the bars as the config says."""
        config, formats = self.config, self.formats
        if self.files:
            bars, formats = read_for_market(list(self.files), config.data, config.market, formats)
        else:
            bars = synthetic.autocorrelated()
        history, test = split(bars, config.test)
        return JobBars(*split_off_validation(history, config.validation), test, history, formats)

    def bound_to(self, parts: JobBars) -> Self:
        """Return the job with the fingerprint and the formats of these bars. Refuse them if it trained on others."""
        found = fingerprint(parts.history)
        if self.fingerprint not in (None, self._fingerprint_on_vendor_scale() if self.vendor_scale else found):
            raise DataError(
                "These are not the bars that the run was training on. Resume with the same files and the same test "
                "split, or start a new run from its weights with --from."
            )
        formats = self.formats if self.fingerprint else parts.formats
        return self.model_copy(update={"fingerprint": found, "formats": formats, "vendor_scale": False})

    def _fingerprint_on_vendor_scale(self) -> str:
        """Hash the bars as a job of format 2 did, with every price scaled to the adjusted close."""
        options = self.config.data
        merging = {key: options[key] for key in ("resample", "timezone", "utc_days") if key in options}

        def scaled(bars: pd.DataFrame) -> pd.DataFrame:
            prices = {name: bars[name] / bars["close"] * bars["adj_close"] for name in PRICES}
            return read_bars(bars.assign(**prices), **merging)

        traded, _ = read_for_market(list(self.files), options | {"adjusted": False, "resample": ""}, self.config.market)
        return fingerprint(split(for_each(scaled, traded), self.config.test)[0])

    def train(self, agent: "Agent", parts: JobBars, folder: Path) -> None:
        """Take the agent to the job's total of steps, saving it as it goes and however it stops."""
        agent.fit(parts.training, 0)  # checks and builds, so that a mistake leaves no folder behind
        total = agent.algorithm.default_steps if self.config.steps is None else self.config.steps
        steps, save = None if total is None else max(total - agent.steps, 0), partial(agent.save, folder)
        checkpoint = _every(CHECKPOINT_SECONDS, save)
        self.write(folder)
        try:
            save()
            agent.fit(parts.training, steps, validation=parts.validation, callbacks=[checkpoint], logs=folder / LOGS)
            save()
        except BaseException:  # not `finally`, since Ctrl-C may come in that last save
            save()
            raise


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Migrate a job of format 1 or 2, whose bars were adjusted only on request, and whose days were in UTC."""
    data = OLD_DEFAULTS | saved["config"].get("data", {})
    vendor_scale = bool(data["adjusted"] and saved["files"])
    return saved | {"config": saved["config"] | {"data": data}, "vendor_scale": vendor_scale}


def plan_job(
    data: list[str] | None, config: Path | None, reading: Table, fee: float | None = None, **flags: Any
) -> Job:
    """Make a job from a command's arguments. Flags override the config file."""
    given = read_config(config).model_dump(exclude_unset=True) if config else {}
    given |= {key: value for key, value in flags.items() if value is not None}
    if fee is not None:
        given["market"] = given.get("market", {}) | {"fee": fee}
    return Job(files=_absolute(data or []), config=Config(**given | {"data": given.get("data", {}) | reading}))


def _absolute(files: list[str]) -> tuple[str, ...]:
    """Make paths absolute, so that a run resumes from any folder. An address is left for the reader to refuse."""
    return tuple(file if "://" in file else str(Path(file).expanduser().absolute()) for file in files)


def inherited_options(folder: Path, files: list[str]) -> Table:
    """Return a run's reading options: all of them for its own files, and those in FOR_ANY_FILE for other files."""
    if not (job := Job.find(folder)):
        return {}
    own = _absolute(files) == job.files
    return {key: value for key, value in job.config.data.items() if own or key in FOR_ANY_FILE}


def merge_options(inherited: Table, reading: Table) -> Table:
    """Override a run's reading options with the flags, and tell the user of those that still apply."""
    chosen = {key: value for key, value in inherited.items() if OLD_DEFAULTS.get(key) != value}
    if standing := [f"{key}={value}" for key, value in chosen.items() if key not in reading]:
        say(f"Reading with the run's options: {', '.join(standing)}.")
    return inherited | reading


def read_like(subject: Path | Config, files: list[str], start: str | None, reading: Table) -> tuple[Bars | None, Bars]:
    """Read bars as a run or a config does. Return the history, if `start` leaves one, and the bars to trade.

    `reading` overrides a run's options. A config has those flags in it already.
    """
    if isinstance(subject, Config):
        bars, _ = read_for_market(files, subject.data, subject.market)
    else:
        options, job = merge_options(inherited_options(subject, files), reading), Job.find(subject)
        formats = job.formats if job and _absolute(files) == job.files else ()
        bars, _ = read_for_market(files, options, read_manifest(subject)["market"], formats)
    history, traded = split_at(bars, start) if start else (None, bars)
    if not count_bars(traded):
        last = all_times(as_instruments(bars).values())[-1]
        raise DataError(f"--start {start} is after the last bar, at {last.isoformat()}. Start earlier.")
    return history, traded


def read_for_market(
    files: list[str], options: Table, market: Mapping[str, Any], known: Sequence[Format] = ()
) -> tuple[Bars, tuple[Format, ...]]:
    """Read one series, or `{symbol: DataFrame}` if the options ask for that or `market` names several assets.

    Return the formats in which the files were read too.
    """
    several = options.get("all_symbols", _names_several(market)) and not (options.get("symbol") or options.get("join"))
    series, report = read_series(files, ReadOptions(**options | {"all_symbols": bool(several)}), known)
    report.warn()
    return series if several else series.popitem()[1], report.formats


def _names_several(market: Mapping[str, Any]) -> bool:
    return any(market.get(key) for key in ("portfolio", "pair", "symbols"))


def _every(seconds: float, action: Callable[[], None]) -> Callable[[object], None]:
    """Make a training callback that calls `action` at most once in this many seconds."""
    last = time.monotonic()

    def callback(_: object) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            action()
            last = time.monotonic()

    return callback
