"""Short runs of training, read by stage through their timers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from btprep import timers
from btprep.profiling.peaks import Peaks, release_free_memory

if TYPE_CHECKING:
    from btprep.agent import Agent

FUSED = "rollout", "inference", "update"  # the timers round the compiled calls
TIMED = (
    "preprocessing",
    "compiling",
    "starting episodes",
    "environment",
    "backtrader",
    "strategy",
    "rewards",
    "sampling",
)


class Setup(NamedTuple):
    seconds: dict[str, float]  # of the stages that come before training is under way
    peaks: dict[str, int]  # of every stage that has a timer
    gauges: Mapping[str, Any]


class Rounds(NamedTuple):
    """The mean round's."""

    seconds: float
    stages: dict[str, float]


def build(agent: "Agent", bars: Any) -> dict[str, float]:
    """Check the policy and make its weights. Preprocessing is not at its true speed yet, so it counts as other."""
    with timers.record(all_threads=False) as recording:
        agent.fit(bars, 0)
    summary = recording.summary()
    compiling = _by_stage(summary)["compiling"]
    return {"compiling": compiling, "other": summary["seconds"] - compiling}


def watch(agent: "Agent", bars: Any, building: Mapping[str, float]) -> Setup:
    """A round that compiles, and one whose memory is traced. The agent must do one thing at a time."""
    summaries = []

    def after_round(_: object) -> None:
        summaries.append(_summary_so_far())
        release_free_memory()
        peaks.trace()

    release_free_memory()
    with timers.record(all_threads=False) as recording, Peaks(_stage_of) as peaks:
        recording.listener = peaks
        agent.fit(bars, 2 * steps_in_a_round(agent), callbacks=[after_round], progress=False)
    # A function first runs as it is compiled. What that run needs belongs to the stages within it.
    peaks.bytes["compiling"] = max(peaks.bytes["compiling"] - peaks.bytes["fused"], 0)
    first = _by_stage(summaries[0])
    once = {name: first[name] + building.get(name, 0) for name in ("preprocessing", "starting episodes", "compiling")}
    return Setup({**building, **once}, peaks.bytes, summaries[-1]["gauges"])


def time_rounds(agent: "Agent", bars: Any, count: int) -> Rounds:
    """`count` rounds with nothing watching them, after one that compiles."""
    summaries = []
    steps = (count + 1) * steps_in_a_round(agent)
    agent.fit(bars, steps, callbacks=[lambda _: summaries.append(_summary_so_far())], progress=False)
    first, last = summaries[0], summaries[-1]
    before, after = _by_stage(first), _by_stage(last)
    stages = {name: max(after[name] - before[name], 0) / count for name in after}
    return Rounds((last["seconds"] - first["seconds"]) / count, stages)


def steps_in_a_round(agent: "Agent") -> int:
    return agent.workers.envs * agent.algorithm.unroll


def _summary_so_far() -> dict[str, Any]:
    recording = timers.current()
    assert recording is not None  # every fit has one
    return recording.summary()


def _by_stage(summary: Mapping[str, Any]) -> defaultdict[str, float]:
    """Seconds, over all threads. What lies outside every stage is "other"."""
    timed = sum(node["total"] for node in summary["timers"].values() if not node["parallel"])
    seconds = defaultdict(float, other=summary["seconds"] - timed)
    for path, node in timers.walk(summary["timers"]):
        seconds["waiting" if path[-1] == "waiting" else _stage_of(path)] += node["self"]
    return seconds


def _stage_of(path: Sequence[str]) -> str:
    """The innermost stage among nested timers, so a user's own timers count towards the stage that they are in."""
    stage = next((name for name in reversed(path) if name in TIMED or name in FUSED), "other")
    if stage == "backtrader" and "starting episodes" in path:
        return "starting episodes"
    return "fused" if stage in FUSED else stage
