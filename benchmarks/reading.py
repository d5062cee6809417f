"""Time and memory of `read_bars` beside pandas, which is told the file's exact format.

    python benchmarks/reading.py [--rows N] [--pairs N] [LAYOUT...]

Each reading runs in a fresh process, and the two readers alternate. Memory is the process's peak, Python and its
imports included, as a multiple of the frame that is returned.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from btprep.data import read_bars

TIME_LIMIT, MEMORY_LIMIT = 1.5, 4.0
DAYS = 20 * 252
VALUES = ["Open", "High", "Low", "Close", "Volume"]


@dataclass(frozen=True)
class Layout:
    times: dict[str, str]
    """The format of each time column, or "ms" for epochs."""
    separator: str = ","
    header: bool = True
    digits: int = 5
    symbols: int = 0
    """If not 0, the table has this many symbols' daily bars, over 20 years, under a name that btprep does not know."""


LAYOUTS = {
    "iso": Layout({"Date": "%Y-%m-%d %H:%M:%S"}),
    "iso-long-numbers": Layout({"Date": "%Y-%m-%d %H:%M:%S"}, digits=17),
    "epoch": Layout({"Date": "ms"}),
    "histdata": Layout({"Date": "%Y%m%d %H%M%S"}, separator=";", header=False),
    "metatrader": Layout({"Date": "%Y.%m.%d", "Time": "%H:%M"}, header=False),
    "day-first": Layout({"Date": "%d/%m/%Y %H:%M"}),
    "500-symbols": Layout({"Date": "%Y-%m-%d"}, symbols=500),
}


def write(path: Path, layout: Layout, rows: int) -> None:
    rng = np.random.default_rng(0)
    times = np.datetime64("2010-01-01T00:00:00") + np.arange(rows) * np.timedelta64(60, "s")
    key = {}
    if layout.symbols:
        times = np.busday_offset("2004-01-01", np.arange(DAYS)).astype("datetime64[s]").repeat(layout.symbols)
        rows, key = len(times), {"Listing": np.tile([f"S{at}" for at in range(layout.symbols)], DAYS)}
    walk = 100 * np.exp(np.cumsum(rng.normal(0, 1e-4, rows + 1)))
    opens, closes, wick = walk[:-1], walk[1:], 1 + rng.uniform(0, 1e-4, rows)
    prices = [opens, np.maximum(opens, closes) * wick, np.minimum(opens, closes) / wick, closes]
    columns = [
        times.astype(np.int64) * 1000 if how == "ms" else pc.strftime(times, how) for how in layout.times.values()
    ]
    columns += [*key.values()] + [price.round(layout.digits) for price in prices] + [rng.integers(1, 10_000, rows)]
    options = pyarrow.csv.WriteOptions(include_header=layout.header, delimiter=layout.separator, quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, [*layout.times, *key, *VALUES]), path, options)


def read_with_pandas(path: str, layout: Layout) -> list[pd.DataFrame]:
    names = [*layout.times, *["Listing"] * bool(layout.symbols), *VALUES]
    frame = pd.read_csv(path, sep=layout.separator, names=names, header=0 if layout.header else None)
    stamps = frame["Date"] + " " + frame["Time"] if "Time" in frame else frame["Date"]
    how = " ".join(layout.times.values())
    bars = frame[VALUES].set_index(pd.to_datetime(stamps, **{"unit" if how == "ms" else "format": how}))
    return [own for _, own in bars.groupby(frame["Listing"].array)] if layout.symbols else [bars]


def measure(reader: str, path: str, name: str) -> dict[str, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    frames = read_bars(path, all_symbols=True).values() if reader == "btprep" else read_with_pandas(path, LAYOUTS[name])
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    digest = float(sum(frame.sum().sum() + frame.index.as_unit("s").asi8.mean() for frame in frames))
    size = sum(frame.memory_usage().sum() for frame in frames)
    return {"seconds": seconds, "cpu": cpu, "memory": peak / size, "digest": digest}


def in_new_process(*arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(name: str, rows: int, pairs: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "bars.csv"
        in_new_process("write", path, name, rows)  # not here, as a child's peak memory starts at its parent's
        runs = [[in_new_process(reader, path, name, rows) for reader in ("btprep", "pandas")] for _ in range(pairs)]
    ours, theirs = zip(*runs, strict=True)
    if not np.isclose(ours[0]["digest"], theirs[0]["digest"], rtol=1e-12, atol=0):
        raise SystemExit(f"{name}: the two readers disagree.")
    ratios = [mine["seconds"] / peer["seconds"] for mine, peer in runs]
    cpu = statistics.median(mine["cpu"] / peer["cpu"] for mine, peer in runs)
    ratio, memory = statistics.median(ratios), max(run["memory"] for run in ours)
    seconds = [statistics.median(run["seconds"] for run in side) for side in (ours, theirs)]
    peers_memory = max(run["memory"] for run in theirs)
    print(
        f"{name:17} {seconds[0]:5.2f} s, pandas {seconds[1]:5.2f} s: {ratio:.2f} ({min(ratios):.2f}-{max(ratios):.2f}) "
        f"times the time, {cpu:.2f} the CPU time. "
        f"Peak memory {memory:.1f} frames, pandas {peers_memory:.1f}"
    )
    return ratio <= TIME_LIMIT and memory < MEMORY_LIMIT and memory <= peers_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=", ".join(LAYOUTS))
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        task, path, name, rows = arguments.child
        print(json.dumps(write(Path(path), LAYOUTS[name], int(rows)) if task == "write" else measure(task, path, name)))
        return
    passed = [compare(name, arguments.rows, arguments.pairs) for name in arguments.layouts]
    if not all(passed):
        raise SystemExit(f"Past {TIME_LIMIT} times pandas's time, {MEMORY_LIMIT} frames of memory or pandas's memory.")


if __name__ == "__main__":
    main()
