"""Choosing each client's noise, charging its ledger, and refusing to overspend."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.common.hashing import digest
from endpoint_functions.privacy.accounting import (
    Steps,
    affordable,
    epsilon_at,
    epsilon_of,
    noise_for,
)
from endpoint_functions.privacy.ledger import HELD_OUT, TRAINING, Account, Charge, Ledger
from endpoint_functions.privacy.settings import Plan, Privacy

LEAST_USEFUL_SHARE = 0.05
"""Of a budget. A new plan for less than this would drown a trained model in noise."""


class BudgetSpentError(RefusalError):
    """The work would take a client past its budget. The orchestrator knows it by this name."""


class Work(NamedTuple):
    """What one fit of a client releases."""

    unit: str
    rate: float
    """The chance that a unit takes part in a step."""
    steps: int


class Forecast(NamedTuple):
    """What a plan would come to, for `check`."""

    noise: float | None
    """None if the budget is spent."""
    spent: float
    """Epsilon before the run."""
    epsilon: float
    """And after it."""
    fits: int
    """How many of the planned ones the budget allows."""


class Accountant:
    """A private site's dealings with its ledger, during one task.

    Whoever adds noise first asks it to `reserve`, and uses the multiplier that this returns. It
    must `settle` before anything that came of that is written where a request can reach it, so
    work that is interrupted costs nothing. Any worker can take over from any other.
    """

    def __init__(self, privacy: Privacy, plan: Plan, ledger: Ledger, *, one_account: bool) -> None:
        """`one_account` ignores the clients' numbers, which the orchestrator chose."""
        self.privacy, self._plan, self._ledger = privacy, plan, ledger
        self._one_account = one_account
        self._reserved: dict[str, list[tuple[Work, float]]] = {}

    def reserve(self, clients: Sequence[int], work: Work) -> float:
        """The noise that suits one release of all these clients' work, if each can pay for it."""
        names = dict.fromkeys(map(self._name_of, clients))
        with self._ledger.held():
            noise = max(self._noise(self._ledger.account(name), work) for name in names)
            wanted = {name: [*self._reserved.get(name, ()), (work, noise)] for name in names}
            self._charges(wanted)
        self._reserved |= wanted
        return noise

    def settle(self) -> None:
        """Record all that is reserved, or raise if another worker has spent the budget since."""
        if self._reserved:
            with self._ledger.held():
                self._ledger.append(self._charges(self._reserved))
            self._reserved = {}

    def charge(self, clients: Sequence[int], work: Work) -> float:
        noise = self.reserve(clients, work)
        self.settle()
        return noise

    def charge_evaluation(self, unit: str, parts: int) -> float:
        """Spend one of so many parts of what the held-out patients have left, and give that."""
        budget, delta = self.privacy.epsilon, self.privacy.delta
        assert budget is not None
        with self._ledger.held():
            spent = total_epsilon(self._ledger.account(HELD_OUT), delta)
            if budget - spent < LEAST_USEFUL_SHARE * budget:
                raise BudgetSpentError(
                    f"its held-out patients have spent an epsilon of {spent:.3g}, and what is left "
                    f"of their budget of {budget:g} does not pay for another evaluation. That "
                    "needs a new study with a larger epsilon"
                )
            share = (budget - spent) / parts
            charge = pure_charge(HELD_OUT, unit, share, spent + share, delta)
            self._ledger.append([replace(charge, run=self._plan.run)])
        return share

    def refuse_overspending(self, client: int, work: Work) -> None:
        """Raise what `charge` would, before the work is done."""
        name = self._name_of(client)
        with self._ledger.held():
            self._charges({name: [(work, self._noise(self._ledger.account(name), work))]})

    def forecast(self, client: int, work: Work) -> Forecast:
        fits, delta = self._plan.fits, self.privacy.delta
        with self._ledger.held():
            account = self._ledger.account(self._name_of(client))
            before = total_epsilon(account, delta)
            try:
                noise = self._noise(account, work)
            except BudgetSpentError:
                return Forecast(None, before, before, 0)
            if self.privacy.epsilon is not None:
                steps, _ = self._affordable(account, work, noise)
                fits = max(0, min(fits, int(steps // work.steps)))
            after = _steps_of(account, work.rate, noise, fits * work.steps)
        return Forecast(noise, before, epsilon_of(after, delta) + account.pure, fits)

    def spent(self, clients: Iterable[int]) -> list[tuple[int, float, float]]:
        """Each client that has been charged, with its epsilon and its latest noise."""
        with self._ledger.held():
            accounts = {client: self._ledger.account(self._name_of(client)) for client in clients}
            return [
                (client, total_epsilon(account, self.privacy.delta), account.latest.noise)
                for client, account in accounts.items()
                if account.latest
            ]

    def secret(self) -> bytes:
        """A key that lasts as long as the ledger, and never leaves the site."""
        with self._ledger.held():
            return self._ledger.secret.encode()

    def _name_of(self, client: int) -> str:
        return TRAINING if self._one_account else f"client {client:d}"

    def _plan_of(self, work: Work) -> str:
        return digest(self._plan.run, self._plan.fits, tuple(work), self.privacy.to_json())

    def _noise(self, account: Account, work: Work) -> float:
        """A new plan spreads what is left of the budget over the fits that are still to come."""
        epsilon, delta = self.privacy.epsilon, self.privacy.delta
        if account.latest and account.latest.unit not in (work.unit, ""):
            raise RefusalError(
                f"its data has spent privacy by {account.latest.unit}, which does not add up with "
                f"privacy by {work.unit}. Keep to the earlier unit"
            )
        if noise := self.privacy.noise or account.noises.get(self._plan_of(work)):
            return noise
        assert epsilon is not None
        taken, order = _steps_of(account), _order_of(account)
        if order:
            whole, left = (epsilon - epsilon_at(order, steps, delta) for steps in ((), taken))
            if left - account.pure < LEAST_USEFUL_SHARE * whole:
                raise self._spent_error(account)
        fits = max(1, self._plan.fits - account.charges[self._plan.run])
        noise = noise_for(epsilon - account.pure, delta, taken, work.rate, fits * work.steps, order)
        if noise is None:
            raise self._spent_error(account)
        return noise

    def _affordable(self, account: Account, work: Work, noise: float) -> tuple[float, float]:
        assert self.privacy.epsilon is not None
        epsilon, delta = self.privacy.epsilon - account.pure, self.privacy.delta
        return affordable(epsilon, delta, _steps_of(account), work.rate, noise, _order_of(account))

    def _charges(self, wanted: Mapping[str, Sequence[tuple[Work, float]]]) -> list[Charge]:
        charges = []
        for name, fits in wanted.items():
            account = self._ledger.account(name).copy()
            for work, noise in fits:
                charges.append(self._charge(name, account, work, noise))
                account.add(charges[-1])
        return charges

    def _charge(self, name: str, account: Account, work: Work, noise: float) -> Charge:
        """The first charge under a budget fixes the order, before any result could sway it."""
        order = _order_of(account)
        if self.privacy.epsilon is not None:
            steps, order = self._affordable(account, work, noise)
            if not steps >= work.steps:
                raise self._spent_error(account)
        total = _steps_of(account, work.rate, noise, work.steps)
        return Charge(
            account=name,
            unit=work.unit,
            run=self._plan.run,
            plan=self._plan_of(work),
            rate=work.rate,
            noise=noise,
            steps=work.steps,
            order=order,
            epsilon=epsilon_of(total, self.privacy.delta) + account.pure,
            delta=self.privacy.delta,
        )

    def _spent_error(self, account: Account) -> BudgetSpentError:
        spent = total_epsilon(account, self.privacy.delta)
        return BudgetSpentError(
            f"its data has spent an epsilon of {spent:.3g}, and what is left of its budget of "
            f"{self.privacy.epsilon:g} does not pay for this round"
        )


def total_epsilon(account: Account, delta: float) -> float:
    return epsilon_of(_steps_of(account), delta) + account.pure


def pure_charge(account: str, unit: str, epsilon: float, total: float, delta: float) -> Charge:
    return Charge(
        kind="pure",
        account=account,
        unit=unit,
        run="",
        plan="",
        rate=1.0,
        noise=1 / epsilon,
        steps=1,
        order=None,
        epsilon=total,
        delta=delta,
    )


def _order_of(account: Account) -> float | None:
    return account.latest.order if account.latest else None


def _steps_of(account: Account, rate: float = 1, noise: float = 1, more: int = 0) -> Steps:
    return tuple((account.steps + Counter({(rate, noise): more})).items())
