"""A locked site's ledgers: one for its patients, and one for any others that its operator names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from endpoint_functions.locked.anchor import LEDGERS
from endpoint_functions.privacy.accountant import pure_charge, total_epsilon
from endpoint_functions.privacy.ledger import (
    HELD_OUT,
    TRAINING,
    Account,
    Ledger,
    charges_in,
    create_ledger,
)
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.study.terms import Study, sha256_of


def ledger_of(folder: Path, patients: str) -> Path:
    return folder / LEDGERS / f"{'patients-' + patients if patients else 'patients'}.jsonl"


def ledger_of_path(folder: Path, data: str | None) -> Path:
    """Version 0.2 kept one for each file or folder of data."""
    return folder / LEDGERS / f"{sha256_of(data)[:32]}.jsonl"


def ledgers_of_paths(folder: Path) -> list[Path]:
    return list((folder / LEDGERS).glob(f"{'[0-9a-f]' * 32}.jsonl"))


def begin(path: Path, inherited: Sequence[Path]) -> None:
    """A new ledger, with all the charges of these."""
    charges, total = [charge for each in inherited for charge in charges_in(each)], Account()
    for charge in charges:
        total.add(charge)
    if charges:
        charges[-1] = replace(charges[-1], epsilon=total_epsilon(total, charges[-1].delta))
    create_ledger(path, charges)


def forfeit(path: Path, studies: Sequence[Study]) -> None:
    """What these studies spent is not known, so it counts as all that they allowed."""
    budgets = [Privacy.from_json(study.privacy) for study in studies if study.privacy]
    if not budgets:
        return
    most, delta = max((budget.epsilon or 0, budget.delta) for budget in budgets)
    ledger = Ledger(path)
    with ledger.held():
        for name in (TRAINING, HELD_OUT):
            total = total_epsilon(ledger.account(name), delta) + most
            ledger.append([pure_charge(name, "", most, total, delta)])


def join_accounts(path: Path) -> None:
    """A patient who was trained on may now be held out, or the reverse, and has paid for both."""
    ledger = Ledger(path)
    with ledger.held():
        if latest := ledger.whole.latest:
            total = total_epsilon(ledger.whole, latest.delta)
            blank = pure_charge("", latest.unit, 1, total, latest.delta)
            for name in (TRAINING, HELD_OUT):
                own = ledger.account(name).latest or replace(blank, account=name)
                ledger.append([replace(own, kind="joined", epsilon=total, time=blank.time)])
