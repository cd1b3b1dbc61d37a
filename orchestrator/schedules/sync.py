"""Rounds in lockstep, and the ways to choose their clients."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from endpoint_functions.common.checks import check_count, check_number, use_plain_numbers
from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.wire.messages import Json
from orchestrator.schedules.base import TWELVE_HOURS, RoundStatus, Schedule


class Uniform:
    def choose(self, status: RoundStatus, count: int) -> Sequence[int]:
        return status.generator().sample(status.roster.numbers, count)

    def learn(self, status: RoundStatus) -> Json:
        return status.memory


class Oort(Uniform):
    """Prefers clients with a high loss that are not slow (Lai et al., OSDI 2021).

    A client's utility is its samples times its loss, plus a bonus that grows while it is passed
    over, times (T / t)^2 if its time t is above the median T. A share of each round, falling from
    90% to 20%, goes to clients that have not been tried.
    """

    def choose(self, status: RoundStatus, count: int) -> Sequence[int]:
        generator = status.generator()
        known = {int(client): seen for client, seen in status.memory.items()}
        untried = [client for client in status.roster.numbers if client not in known]
        exploring = max(0.2, 0.9 * 0.98 ** (status.round - 1))
        # Rounded at random, so that a round of few clients still explores now and then.
        explore = int(exploring * count + generator.random())
        chosen = generator.sample(untried, min(len(untried), max(explore, count - len(known))))
        if exploit := count - len(chosen):
            scores = self._scores(known, status.round)
            cutoff = 0.95 * sorted(scores.values())[-exploit]
            # Weighted sampling without replacement, among those near or above the cutoff.
            keys = {c: generator.expovariate(1) / s for c, s in scores.items() if s >= cutoff}
            chosen += sorted(keys, key=keys.__getitem__)[:exploit]
        return chosen

    def _scores(self, known: dict[int, list[float]], round: int) -> dict[int, float]:
        utilities = sorted(utility for utility, _, _ in known.values())
        ceiling = utilities[int(0.95 * len(utilities))] or 1.0  # one outlier must not rule
        preferred = statistics.median(seconds for _, seconds, _ in known.values())
        return {
            client: (min(utility / ceiling, 1) + math.sqrt(0.1 * math.log(round) / last))
            * ((preferred / seconds) ** 2 if seconds > preferred > 0 else 1)
            for client, (utility, seconds, last) in sorted(known.items())
        }

    def learn(self, status: RoundStatus) -> Json:
        # A client that failed or came late is taken for useless and slow, until tried again.
        slow = 2 * max(each.seconds for each in status.results)
        absent = {str(client): [0.0, slow, status.round] for client in status.sent}
        seen = {
            str(each.client): [each.samples * abs(each.loss or 0), each.seconds, status.round]
            for each in sorted(status.results, key=lambda result: result.client)
        }
        return {**status.memory, **absent, **seen}


SELECTIONS = {"uniform": Uniform(), "oort": Oort()}


@dataclass(frozen=True)
class Sync(Schedule):
    """Rounds in lockstep: select clients, and wait for all of them until the deadline.

    Args:
        fraction: The share of the clients that train in a round.
        quorum: How many of them must answer for the round to count. By default, a majority.
        deadline: Seconds to wait, from when a task is sent. They do not run while your own process
            is paused, as by Ctrl-Z.
        extra: Over-selection: 0.3 asks 30% more clients than are wanted, and closes the round when
            enough have answered.
        selection: How the clients are chosen: `"uniform"` or `"oort"`.
    """

    fraction: float = 1.0
    # These two only decide whether a round happens, so a resumed run may change them.
    quorum: int | None = field(default=None, compare=False)
    deadline: float = field(default=TWELVE_HOURS, compare=False)
    _: KW_ONLY
    extra: float = 0.0
    selection: str = "uniform"

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        check_number("fraction", self.fraction, positive=True)
        check_number("deadline", self.deadline, positive=True)
        check_number("extra", self.extra)
        if self.fraction > 1:
            raise FedspanError(
                f"fraction is a share of the clients, at most 1, not {self.fraction}"
            )
        if self.quorum is not None:
            check_count("quorum, a count of clients,", self.quorum)
        if self.selection not in SELECTIONS:
            raise FedspanError(
                f"there is no selection {self.selection!r}. "
                + suggestion(self.selection, SELECTIONS)
            )

    @property
    def task_per_client(self) -> bool:
        return self.extra > 0

    @property
    def adaptive(self) -> bool:
        return self.selection != "uniform"

    @property
    def tolerates_absence(self) -> bool:
        return self.quorum is not None

    def check(self, clients: int) -> None:
        if self.min_count(clients) > self.target_count(clients):
            raise FedspanError(
                f"a quorum of {self.quorum} can never be met, as a round has "
                f"{self.target_count(clients)} clients. Lower the quorum or raise the fraction"
            )

    def pick(self, status: RoundStatus) -> Sequence[int]:
        if status.accepted or status.failures:
            return ()
        clients = status.roster.clients
        count = min(clients, math.ceil(round(self.target_count(clients) * (1 + self.extra), 6)))
        chosen = SELECTIONS[self.selection].choose(status, count)
        if all(status.roster.size(client) == 0 for client in chosen):  # they would give no model
            able = [client for site in status.roster for client in site.training_clients]
            chosen = [status.generator("instead").choice(able), *chosen[1:]]
        return sorted(client for client in chosen if client not in status.sent)

    def target_count(self, clients: int) -> int:
        return max(1, round(self.fraction * clients))

    def min_count(self, clients: int) -> int:
        return self.quorum or self.target_count(clients) // 2 + 1

    def learn(self, status: RoundStatus) -> Json:
        return SELECTIONS[self.selection].learn(status)
