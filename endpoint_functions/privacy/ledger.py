"""The ledger: a file that only grows, with a line of JSON for each charge.

Its first line holds the format and a secret. A charge is synced before the work that it pays for
can leave the site, so a kill at any moment leaves the ledger at or above what was released.
"""

import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

from endpoint_functions.common.atomic import replacing, sync
from endpoint_functions.common.errors import FedspanError, RefusalError
from endpoint_functions.common.locks import locked

FORMAT = 2
"""In format 1, every charge is Gaussian and does not say so."""
TRAINING, HELD_OUT = "data", "held out"
"""A locked site's accounts. No patient is in both, so each has the whole budget."""
LOCK_SECONDS = 600.0
_LOCKS_FIX = "Keep the privacy ledger on a file system that has locks"


@dataclass(frozen=True, kw_only=True)
class Charge:
    """One line of a ledger."""

    account: str
    unit: str
    """Empty where it is not known."""
    run: str
    plan: str
    """Charges under one plan have the same noise."""
    rate: float
    noise: float
    steps: int
    order: float | None
    """The Rényi order at which the account's budget is enforced, once it has had one."""
    epsilon: float
    """The account's total with this charge, so that reading it needs no accountant."""
    delta: float
    time: str = field(default_factory=partial(time.strftime, "%Y-%m-%dT%H:%M:%S%z"))
    kind: Literal["gaussian", "pure", "joined"] = "gaussian"
    """Steps of the Gaussian mechanism, each on a Poisson sample of the account's units; or an
    epsilon of one over `noise`, as Laplace noise costs; or all that any account has spent so far,
    once patients may have moved between the accounts."""


@dataclass
class Account:
    """The sum of the charges for one body of data."""

    latest: Charge | None = None
    steps: Counter[tuple[float, float]] = field(default_factory=Counter)
    """By rate and noise."""
    pure: float = 0.0
    """The epsilons that simply add up."""
    noises: dict[str, float] = field(default_factory=dict)
    """By plan."""
    charges: Counter[str] = field(default_factory=Counter)
    """By run."""

    def copy(self) -> "Account":
        return replace(
            self, steps=self.steps.copy(), noises=self.noises.copy(), charges=self.charges.copy()
        )

    def add(self, charge: Charge) -> None:
        self.latest = charge
        if charge.kind == "joined":
            return
        if charge.kind == "pure":
            self.pure += 1 / charge.noise
        else:
            self.steps[charge.rate, charge.noise] += charge.steps
        self.noises[charge.plan] = charge.noise
        self.charges[charge.run] += 1


class Ledger:
    """One ledger file, which a site's workers share. It is used only within `with held()`.

    It remembers how far it has read, so that a long ledger is read once by each process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.secret = ""
        self.accounts: dict[str, Account] = {}
        self.whole = Account()
        """All the accounts' charges together."""
        self._read_to = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock out the other workers, and take in what they have charged."""
        if not self.path.is_file():
            raise RefusalError(
                f"its privacy ledger {self.path.name} is missing, so what its data has spent is "
                "not known. Restore that file, or at a locked site approve the study again"
            )
        with locked(_lock_of(self.path), LOCK_SECONDS, fix=_LOCKS_FIX):
            try:
                with self.path.open("rb") as file:
                    self._catch_up(file)
            except (ValueError, LookupError, TypeError) as error:
                self._read_to = 0
                raise FedspanError(
                    f"its privacy ledger {self.path} is damaged ({error}). Restore that file"
                ) from error
            yield

    def account(self, name: str) -> Account:
        return self.accounts.get(name) or Account()

    def append(self, charges: list[Charge]) -> None:
        with self.path.open("r+b") as file:
            file.truncate(self._read_to)  # what a kill cut short, which paid for nothing
            file.seek(self._read_to)
            file.write(_entries(charges))
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            self._catch_up(file)

    def _catch_up(self, file: BinaryIO) -> None:
        first = file.readline().rstrip()
        header = json.loads(first)
        if header["format"] > FORMAT:
            raise FedspanError(f"{self.path} was written by a newer fedspan: upgrade fedspan")
        if header["secret"] != self.secret or not self._read_to:
            self.secret, self.accounts, self._read_to = header["secret"], {}, len(first)
            self.whole = Account()
        if os.fstat(file.fileno()).st_size < self._read_to:
            raise ValueError("it has become shorter")
        file.seek(self._read_to)
        unread = _whole_entries(file.read())
        for charge in _charges(unread):
            account = self.accounts.setdefault(charge.account, Account())
            account.add(charge)
            self.whole.add(charge)
            if charge.kind == "joined":
                account.steps, account.pure = self.whole.steps.copy(), self.whole.pure
        self._read_to += len(unread)


def _entries(charges: Iterable[Charge]) -> bytes:
    """Each starts with its line break, so that a whole one always ends the file."""
    return b"".join(b"\n" + json.dumps(asdict(charge)).encode() for charge in charges)


def _whole_entries(content: bytes) -> bytes:
    content = content.rstrip()
    return content if content.endswith(b"}") else content.rpartition(b"\n")[0].rstrip()


def _charges(entries: bytes) -> Iterator[Charge]:
    for line in filter(bytes.strip, entries.splitlines()):
        charge = Charge(**json.loads(line))
        if not (0 < charge.rate <= 1 and charge.noise > 0 and charge.steps > 0):
            raise ValueError("a charge is out of range")
        yield charge


def charges_in(path: Path) -> list[Charge]:
    with Ledger(path).held():  # which refuses one that is damaged
        return list(_charges(_whole_entries(path.read_bytes()).partition(b"\n")[2]))


def create_ledger(path: Path, charges: Iterable[Charge] = ()) -> None:
    """Make a ledger, unless there is one already."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(_lock_of(path), LOCK_SECONDS, fix=_LOCKS_FIX):
        if path.exists():
            return
        with replacing(path, mode=0o600) as file:
            file.write(json.dumps({"format": FORMAT, "secret": secrets.token_hex(32)}).encode())
            file.write(_entries(charges))
        sync([path], folders=[path.parent])


def spent(path: Path) -> list[dict[str, Any]]:
    """A row for each account that has been charged."""
    ledger = Ledger(path)
    with ledger.held():
        return [
            {
                "account": name,
                "unit": latest.unit,
                "epsilon": latest.epsilon,
                "delta": latest.delta,
                "charges": account.charges.total(),
                "runs": len(account.charges),
            }
            for name, account in ledger.accounts.items()
            if (latest := account.latest)
        ]


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")
