"""What differs between a run as it was stored and as it is resumed.

Any difference is refused, unless the user passes `accept_changes`. It is then recorded, and a few
differences are refused even so, because the checkpoint would mean nothing after them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.fingerprint import differ, is_redrawn
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import TensorRoles
from orchestrator.algorithms import Algorithm
from orchestrator.session.roster import SiteSession
from orchestrator.storage.state import State

_FIXED = ("algorithm", "compression", "privacy", "secure_sum", "seed", "tensors")
_ONLY_WHEN_SET = ("privacy", "site ", "secure_sum")
"""The beginnings of the keys whose absence is a value."""
_NEW_RUN = "start a new run from this one, with train(run, ...)"
_ACCEPT = "accept_changes=True (`fedspan resume --accept-changes`)"

Fingerprints = Mapping[str, Mapping[str, str]]
"""By where the data is, and then by the first client that reads each source."""


class Change(NamedTuple):
    key: str
    """The setting's, as in run.json."""
    message: str
    possible: bool = True

    @property
    def moves_the_test(self) -> bool:
        """Whether losses from before it cannot be compared with later ones."""
        key = self.key
        return key in ("clients", "test", "objective") or key.endswith(("data", "samples"))


def changed_settings(saved: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    keys = [
        key
        for key in {**saved, **now}
        # A setting that a later fedspan adds is not in older runs, and is no change.
        if saved.get(key) != now.get(key) and (key in saved or key.startswith(_ONLY_WHEN_SET))
    ]
    changes = []
    for key in keys:
        before, after = saved.get(key, "not set"), now.get(key, "not set")
        if key.rpartition(".")[0] in keys:  # another algorithm has other options
            continue
        if key.endswith(": data") and "not set" in (before, after):  # "sites" says it
            continue
        # A class of the user's own is "Name#hash(options)", and may be mended under its name.
        mended = key == "algorithm" and before.partition("#")[0] == after.partition("#")[0]
        possible = key not in _FIXED or mended
        changes.append(Change(key, f"{key} was {before} and is now {after}", possible))
    return changes


def changed_data(saved: Fingerprints, now: Fingerprints) -> list[Change]:
    return [
        Change(
            f"{place}: data",
            f"the data of {place} has other samples than before, or the same in another order, "
            "so rows that were trained on may now be test rows",
        )
        for place, sources in now.items()
        if any(differ(old, sources.get(n, old)) for n, old in saved.get(place, {}).items())
    ]


def refuse_redrawn(then: Fingerprints | None, sites: Iterable[SiteSession], fix: str) -> None:
    """`then` is what the model's run knew of its data."""
    for site in sites:
        known = {} if site.spec.role == "test" else (then or {}).get(site.label, {})
        now = site.survey.fingerprints if site.survey else {}
        if any(is_redrawn(known[n], now[n]) for n in known.keys() & now):
            raise FedspanError(
                f"{site.label} holds out other rows than when this model was trained, so the "
                "model would be tested on its training rows. A table's rows change sides if a "
                "column is added, renamed or rewritten, even an ignored one, unless "
                "Data(group=...) names the patient. Train anew, or at an open site put the "
                f"columns, group and holdout back. If these are other patients, {fix}"
            )


def refuse(changes: Sequence[Change], *, accepted: bool) -> None:
    if fixed := [change for change in changes if not change.possible]:
        refused, fix = fixed if accepted else changes, f"Put them back, or {_NEW_RUN}"
    elif changes and not accepted:
        refused, fix = changes, f"Put them back, or go on under them with {_ACCEPT}, or {_NEW_RUN}"
    else:
        return
    listed = "; ".join(change.message for change in refused)
    raise FedspanError(f"this run cannot be resumed with other settings: {listed}. {fix}")


def adjusted(
    state: State, changes: Sequence[Change], algorithm: Algorithm, roles: TensorRoles
) -> tuple[State, list[Change]]:
    """The state to go on from, and the changes with what follows from them."""
    changes, state = list(changes), replace(state, since_best=0)
    if any(change.moves_the_test for change in changes):
        state = replace(state, best=None, best_round=0, best_loss=None)
    if not state.groups or not any(change.key == "clients" for change in changes):
        return state, changes
    name = type(algorithm).__name__
    if not algorithm.has_global_model:
        raise FedspanError(
            f"{name} keeps a model for each client and their relations, so its clients cannot "
            "change. Put the sites back, or start a new run"
        )
    # State on both sides may be one sum over the clients, as SCAFFOLD's controls are.
    if any(owner >= 0 for owner in state.pointers) and not roles.kept:
        state = replace(state, groups={}, on_disk=(), pointers={})
        changes.append(Change("clients", f"{name}'s state starts afresh, here and at the sites"))
    return state, changes


def events_of(info: Json, number: int) -> list[Json]:
    """The accepted changes that this round is the first to run under."""
    return [
        {"kind": "change", "site": None, "message": change["message"]}
        for change in info.get("changes", ())
        if change["round"] == number
    ]
