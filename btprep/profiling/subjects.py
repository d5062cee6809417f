"""The copy of an agent that is profiled."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from btprep.algorithms import DQN
from btprep.market import Market
from btprep.policies.sources import tapes_for
from btprep.profiling import apart, trials
from btprep.profiling.copies import copy_of, take_weights
from btprep.profiling.peaks import Cost
from btprep.profiling.result import Profile, table_of
from btprep.training.environments import made_by
from btprep.workers.spaces import spaces_of

if TYPE_CHECKING:
    from btprep.agent import Agent

ONE_THING_AT_A_TIME = {"threads": 1, "asynchronous": False, "processes": False}  # so that memory has one cause


class Subject:
    """Making one builds the copy, with any of the two settings changed. It trains only when it is measured."""

    def __init__(self, agent: "Agent", bars: Any, window: int | None = None, episode_bars: int | None = None) -> None:
        self._bars, self._workers = bars, agent.workers
        market = agent.market.model_copy(update={"episode_bars": episode_bars or agent.market.episode_bars})
        chosen = None if market == Market() else market  # with none, an environment's own applies
        workers = agent.workers.model_copy(update=ONE_THING_AT_A_TIME)
        self.serial = type(agent)(copy_of(agent.policy, window), chosen, agent.algorithm, workers, agent.seed)
        self._building = trials.build(self.serial, bars)
        take_weights(self.serial.policy, agent.policy)

    def measure(self, threads: int, rounds: int, reading: Cost | None) -> Profile:
        """Rounds are timed with the agent's own workers, on this many threads. The rest is measured only once."""
        setup, fused, agent = self._setup, self._fused, self.serial
        if (workers := self._workers.model_copy(update={"threads": threads})) != agent.workers:
            agent = type(agent)(agent.policy, agent.market, agent.algorithm, workers, agent.seed)
        timed = trials.time_rounds(agent, self._bars, rounds)
        table = table_of(reading, setup, timed, fused)
        return Profile(table, trials.steps_in_a_round(agent), timed.seconds, timed.stages.get("fused", 0.0))

    @cached_property
    def _setup(self) -> trials.Setup:
        return trials.watch(self.serial, self._bars, self._building)

    @cached_property
    def _fused(self) -> dict[str, Cost]:
        policy, market = self.serial.policy, self.serial.market
        if callable(self._bars):
            return apart.policy_costs(policy, self._workload(_positions_in(self._bars)))
        tape = max(tapes_for(policy, market, self._bars), key=len)  # an instrument that lists late may have no bars
        load = self._workload(len(tape.views))
        return apart.policy_costs(policy, load) | {"broker": apart.broker_cost(market, tape.bars, load)}

    def _workload(self, positions: int) -> apart.Workload:
        agent, gauges = self.serial, self._setup.gauges
        return apart.Workload(
            envs=agent.workers.envs,
            steps=agent.algorithm.unroll,
            positions=positions,
            stride=agent.market.decide_every,
            stored=callable(self._bars),
            updates=int(gauges["updates"]["last"]),
            batch=int(gauges["batch_size"]["last"]),
            passes=2 if isinstance(agent.algorithm, DQN) else 1,  # the other is the target network's
        )


def _positions_in(make_env: Any) -> int:
    with made_by(make_env) as env:
        spaces = spaces_of(env)
        return spaces.view([spaces.blank()]).rows.shape[1]
