"""`Profile`, the profiler's result, as a table, as text, as JSON and as a figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from btprep.profiling.measuring import RoundTimes, SetupCosts, Usage

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

STAGES = (
    "reading data",
    "starting episodes",
    "preprocessing",
    "encoder forward",
    "encoder backward",
    "recurrent core",
    "broker",
    "environment",
    "backtrader",
    "strategy",
    "rewards",
    "sampling",
    "optimiser",
    "regression",
    "gradient",
    "held-out test",
    "compiling",
    "waiting",
    "other",
)
ALWAYS = "starting episodes", "sampling", "compiling", "waiting"  # shown even if they took no time


@dataclass(frozen=True, eq=False)
class Profile:
    """Where the time and memory of training go, as `Agent.profile` measured it. Print it, or call `plot`.

    Attributes:
        table: a row for each stage: seconds `once` and `per_round`, the latter's fraction (`share`) of a round,
            `peak_bytes`, and whether it is `fused` with others in training, and so was timed apart.
        round_steps: the steps in a round.
        round_seconds: how long a round takes.
        fused_seconds: what the fused stages take together in a round of training.
        scans: for each scanned setting, the profile at each of its values.
    """

    table: pd.DataFrame
    round_steps: int
    round_seconds: float
    fused_seconds: float
    scans: Mapping[str, Mapping[int, "Profile"]] = field(default_factory=dict)

    @property
    def steps_per_second(self) -> float:
        """The speed of training, leaving out compiling."""
        return self.round_steps / self.round_seconds

    @property
    def work(self) -> pd.DataFrame:
        """The rows of the stages that work in each round. Waiting is left out, as it overlaps them."""
        return self.table[self.table.per_round > 0].drop("waiting", errors="ignore")

    def summary(self) -> dict[str, Any]:
        """Gather the whole profile, with its scans.

        Returns:
            A dict that is ready for JSON.
        """
        totals = "steps_per_second", "round_steps", "round_seconds", "fused_seconds"
        return {
            **{name: getattr(self, name) for name in totals},
            "stages": self.table.to_dict("index"),
            "scans": {
                name: [{"value": value, **found.summary()} for value, found in scan.items()]
                for name, scan in self.scans.items()
            },
        }

    def plot(self) -> "Figure":
        """Draw each stage's time and memory, and below them each scan.

        Returns:
            The Matplotlib figure.
        """
        from matplotlib import colormaps, pyplot  # slow to load, and most profiles are only printed

        palette = [colormaps["tab20"](n) for n in (*range(0, 20, 2), *range(1, 20, 2))]
        heights = [4.2] + [2.8] * len(self.scans)
        figure = pyplot.figure(figsize=(11, sum(heights)), layout="constrained")
        top, *rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        colours = dict(zip(self.table.index, palette, strict=False))
        _plot_stages(top, self, colours)
        for row, (name, scan) in zip(rows, self.scans.items(), strict=True):
            _plot_scan(row, name, scan, colours)
        for axes in figure.get_axes():
            axes.spines[["top", "right"]].set_visible(False)
        return figure

    def __repr__(self) -> str:
        apart = self.table.per_round[self.table.fused].sum()
        lines = [
            f"A round of {self.round_steps:,} steps takes {_time(self.round_seconds)}: "
            f"{self.steps_per_second:,.0f} steps a second.",
            "",
            f"{'stage':20}{'once':>10}{'each round':>12}{'share':>8}{'peak memory':>14}",
            *map(_stage_line, self.table.itertuples()),
        ]
        if apart:
            lines += [
                "",
                f"* Fused in training, so timed apart. Apart they take {_time(apart)}, and fused "
                f"{_time(self.fused_seconds)}.",
                "Threads overlap, so the fractions may add up to more than 100%.",
            ]
        for name, scan in self.scans.items():
            lines += ["", f"{name:14}{'steps a second':>16}{'peak memory':>14}  slowest stage"]
            lines += [_scan_line(value, found) for value, found in scan.items()]
        return "\n".join(lines)


def stage_table(
    reading: Usage | None, setup: SetupCosts, rounds: RoundTimes, fused: Mapping[str, Usage]
) -> pd.DataFrame:
    """Combine the measurements into `Profile.table`."""
    once = {**setup.seconds, **({"reading data": reading.seconds} if reading else {})}
    peaks = {**setup.peaks, **({"reading data": reading.peak} if reading else {})}
    rows = {}
    for stage in STAGES:
        if stage in (*ALWAYS, *once, *rounds.stages, *fused):
            apart = fused.get(stage, Usage())
            seconds = rounds.stages.get(stage, 0.0) + apart.seconds
            rows[stage] = {
                "once": once.get(stage, 0.0),
                "per_round": seconds,
                "share": seconds / rounds.seconds,
                "peak_bytes": max(peaks.get(stage, 0), apart.peak),
                "fused": stage in fused,
            }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("stage")


def _stage_line(row: Any) -> str:
    name, fraction = f"{row.Index}{' *' * row.fused}", f"{row.share:.1%}" if row.per_round else "-"
    return f"{name:20}{_time(row.once):>10}{_time(row.per_round):>12}{fraction:>8}{_size(row.peak_bytes):>14}"


def _scan_line(value: int, found: Profile) -> str:
    work = found.work
    return f"{value:<14,}{found.steps_per_second:>16,.0f}{_size(work.peak_bytes.max()):>14}  {work.per_round.idxmax()}"


def _time(seconds: float) -> str:
    if not seconds:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 1e-3 else 2}f} ms"


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count else "-"


def _plot_stages(figure: "SubFigure", profile: Profile, colours: Mapping[str, tuple]) -> None:
    table = profile.table
    names = [f"{stage}{' *' * fused}" for stage, fused in table.fused.items()]
    columns = {"ms each round": table.per_round * 1e3, "seconds, once": table.once, "peak MB": table.peak_bytes / 1e6}
    for axes, (label, values) in zip(figure.subplots(1, 3, sharey=True), columns.items(), strict=True):
        bars = axes.barh(names, values, color=list(colours.values()))
        axes.bar_label(bars, [f"{x:,.{2 if x < 10 else 0}f}" if x >= 0.005 else "" for x in values], padding=2, size=8)
        axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6), xmargin=0.15)
    figure.suptitle(f"{profile.steps_per_second:,.0f} steps a second   (* fused in training, so timed apart)")


def _plot_scan(figure: "SubFigure", name: str, scan: Mapping[int, Profile], colours: Mapping[str, tuple]) -> None:
    """Draw one scan's times, speeds and memory, with each stage in the colour that it has above."""
    times, speed, memory = figure.subplots(1, 3)
    labels = [f"{value:,}" for value in scan]
    tables = {label: x.work for label, x in zip(labels, scan.values(), strict=True)}
    _plot_stacked(times, pd.DataFrame({label: table.per_round * 1e3 for label, table in tables.items()}), colours)
    speed.bar(labels, [found.steps_per_second for found in scan.values()], color="grey")
    largest = [table.peak_bytes.idxmax() for table in tables.values()]
    peaks = [table.peak_bytes.max() / 1e6 for table in tables.values()]
    memory.bar(labels, peaks, color=[colours[stage] for stage in largest])
    for axes, label in ((times, "ms of work each round"), (speed, "steps a second"), (memory, "largest peak, MB")):
        axes.set(xlabel=name, ylabel=label)


def _plot_stacked(axes: "Axes", table: pd.DataFrame, colours: Mapping[str, tuple]) -> None:
    table = table.fillna(0)
    below = table.cumsum() - table
    for stage, values in table.iterrows():
        axes.bar(table.columns, values, bottom=below.loc[stage], color=colours[stage])
    axes.set_ylim(0, 1.05 * table.sum().max())
