"""The orchestrator's side of a secure sum: the sites' keys, the terms, and the totals."""

import json
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from endpoint_functions.common.errors import BadReplyError, FedspanError
from endpoint_functions.entries import SmallCells
from endpoint_functions.secure import updates
from endpoint_functions.secure.fixed_point import from_wide
from endpoint_functions.secure.masks import CHECK, CHECK_SPEC, Unmasked, can_be_masked, under
from endpoint_functions.site.guards.masking import ENTRIES, MAY_DIFFER, MEANS, SCALARS
from endpoint_functions.site.tasks import KINDS
from endpoint_functions.wire.mean import Update, check_tensors
from endpoint_functions.wire.messages import WANTED, Assignment, Json, Task, Terms, bare_assignment
from endpoint_functions.wire.replies import Member
from endpoint_functions.wire.roles import reply_layouts
from endpoint_functions.wire.tensors import Layout, Spec, layout_of, layout_to_json
from orchestrator.session.exchange import Exchange
from orchestrator.session.pool import Pool, Totals
from orchestrator.session.roster import SiteSession
from orchestrator.support.formatting import first_few
from orchestrator.support.progress import log

if TYPE_CHECKING:
    from orchestrator.session.session import Session

MOST_ENTRY_BYTES = 256 << 20
MOST_ATTEMPTS = 4
_FIX = "Resume the run, and see that all sites have the same version of fedspan"


def check_site_count(count: int) -> None:
    if count < 2:
        raise FedspanError(
            "secure_sum hides each site among the others, so it needs two sites with training "
            "samples, and better three. To simulate that, give each client a Site of its own"
        )


class MaskedPool(Pool):
    """All the sites that train answer as one. A test site answers on its own.

    A task that opens a session is first answered with outlines, and then summed as often as its
    entries want. Any other is summed at once.
    """

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.members = [site for site in session.sites if site.spec.trains]
        self._layouts: dict[str, Json] = {}
        """By kind of task, that of the numbers which the sites did not all have. It does not
        serve a task that says what is wanted, as the shapes depend on that."""
        self._attempt = ""
        """What a task starts with. It is the same in every launch, so sites find their replies."""
        self._is_checked = False

    def check_sites(self) -> None:
        if self._is_checked:
            return
        check_site_count(len(self.members))
        if absent := [site.label for site in self.members if site.member is None]:
            raise FedspanError(
                f"a secure sum needs every site, and {first_few(absent, 5)} has not answered. "
                "Look at it with `fedspan check`"
            )
        keys = {_member(site).key for site in self.members}
        if len(keys) < len(self.members):
            raise FedspanError("two sites of the secure sum are one locked endpoint. Join them")
        studies = [_member(site).peers for site in self.members]
        for site, peers in zip(self.members, studies, strict=True):
            if peers is not None and set(peers) != keys:
                raise FedspanError(
                    f"{site.label} adds up only with all the training sites of its study, and "
                    "these are others. Use the study's sites, or write a new study"
                )
        if any(studies):
            self._check_locked(studies)
        if len(self.members) < 3:
            log.warning(
                "with two sites in a secure sum, each can take its own part from the sum and so "
                "learn the other's. Three or more hide it"
            )
        self._is_checked = True

    def _check_locked(self, studies: Sequence[object]) -> None:
        if not all(studies):
            raise FedspanError("a secure sum needs all its sites locked, or none of them")
        first, *others = self.members
        for site in others:
            for name, value in vars(site.training).items():
                if name not in MAY_DIFFER and value != getattr(first.training, name):
                    raise FedspanError(
                        f"{site.label} and {first.label} differ in training.{name}. Locked sites "
                        "add up only if they train alike, so give that setting to the whole run"
                    )

    def prepared(
        self, site: SiteSession, task: Task, work: Sequence[Assignment]
    ) -> tuple[Task, Sequence[Assignment]]:
        """The task with its terms, if it is one whose answer is summed."""
        kind = KINDS.get(task.kind)
        if task.single:
            raise FedspanError(
                "round.ask brings back single clients' answers, which secure_sum hides. Leave one "
                "of the two out"
            )
        is_summed = kind and kind.summed and (WANTED in task.setup or not kind.opens)
        if task.terms or not (kind and is_summed and site.spec.trains):
            return task, work
        self.check_sites()
        if not kind.opens:  # also those with nothing to measure, as the site demands
            given = {assignment.client: assignment for assignment in work}
            work = [given.get(client) or bare_assignment(client) for client in site.clients]
        samples = {_member(s).key: _planned_samples(s) if task.sends else 0 for s in self.members}
        if task.sends:
            check_site_count(sum(map(bool, samples.values())))
        layout = {} if WANTED in task.setup else self._layouts.get(task.kind, {})
        terms = Terms(run=self._session.run, samples=samples, attempt=self._attempt, layout=layout)
        layouts = reply_layouts(task.sends, self._session.roles).values()
        # No element of a tensor takes over eight times its bytes, and a name has room beside it.
        limit = sum(8 * spec.nbytes + 2048 for own in layouts for spec in own.values())
        # Masked numbers cannot be compressed, so `compression` is left to the way down.
        task = replace(task, compression=None, residual=None, result_limit=MOST_ENTRY_BYTES + limit)
        return replace(task, terms=terms), work

    def next(self, waiting: Collection[Exchange]) -> Totals | None:
        return self._sum(sorted(waiting, key=lambda one: one.site.index)) if waiting else None

    def totals(self, exchanges: Iterable[Exchange]) -> list[Totals]:
        plain = super().totals(exchanges)
        apart = [own for own in plain if own.site not in self.members]
        summed = [own.exchanges[0] for own in plain if own.site in self.members]
        if not summed:
            return plain
        if summed[0].task.terms:
            found = self._sum(summed)
        elif (found := Totals(summed)).failures:
            return plain
        else:
            self.check_sites()
            kind = KINDS[summed[0].task.kind]
            by_key = {_member(one.site).key: one.entries for one in summed}
            with _reading_totals():
                wanted = {
                    name: entry.wanted(
                        {key: own[name] for key, own in by_key.items() if name in own}
                    )
                    for name, entry in kind.summed.items()
                }
            if all(own is None for own in wanted.values()):  # the outlines say all
                return plain
            found = self._sum_again(found, wanted)
        return [found, *apart]

    def _sum_again(self, before: Totals, wanted: Json) -> Totals:
        blob = self._session.store.put_bytes(WANTED, json.dumps(wanted).encode())
        found = self._sum([self._resend(one, blob) for one in before.exchanges], wanted)
        found.earlier[:0] = [*before.earlier, *before.exchanges]
        return found

    def _sum(self, sent: list[Exchange], wanted: Json | None = None) -> Totals:
        """Wait for these tasks, one at each site, and begin anew where they cannot be added."""
        session, task, wanted = self._session, sent[0].task, wanted or {}
        if {one.site for one in sent} != set(self.members) or len(sent) != len(self.members):
            raise FedspanError("a secure sum needs one task at every site that trains. Use Sync()")
        found, coding, reasons = Totals(sent), self._coding(task), list[str]()
        while True:
            if self._wait(found, coding.layout):
                self._fill_in(found)
            if not self._wait(found, coding.layout):
                return replace(found, lacking="a secure sum needs every client of every site")
            if (reason := _why_not_added(found.exchanges)) is None:
                break
            if reason in reasons or len(reasons) + 1 == MOST_ATTEMPTS:
                raise FedspanError(
                    f"the secure sum failed in {len(reasons) + 1} attempts, the last time as "
                    f"{reason}. {_FIX}"
                )
            reasons.append(reason)
            again = f"the secure sum began a new attempt at all sites, as {reason}"
            found.exchanges[0].left_out = "retry", again
            found.earlier += found.exchanges
            attempt = uuid.uuid4().hex
            if any(other.task.kind == task.kind for other in session.pending):
                # Tasks that were sent ahead are made again too, and need new masks as well.
                self._attempt = attempt
            found.exchanges = [self._resend(one, attempt=attempt) for one in found.exchanges]
        total = Unmasked([exchange.result or {} for exchange in found.exchanges])
        with _reading_totals():
            finer = self._read_entries(found, total, wanted)
            if task.sends:
                _read_update(found, total, coding)
        return self._sum_again(found, wanted | finer) if finer and not task.sends else found

    def _read_entries(self, found: Totals, total: Unmasked, wanted: Json) -> Json:
        """Returns what to add up next, of the entries that came out too coarse."""
        notices: dict[str, None] = {}
        limit = SmallCells(max(_member(s).min_count for s in self.members), notices.setdefault)
        finer = {}
        for name, entry in KINDS[found.exchanges[0].task.kind].summed.items():
            if own := under(f"{ENTRIES}{name}/", total):
                found.entries[name] = value = entry.decode(own, wanted.get(name))
                if entry.is_limited_as_total and limit.min_count > 1:
                    found.entries[name] = entry.limited(value, limit)
                finer[name] = entry.finer(own, wanted.get(name))
        if notices:
            found.exchanges[0].left_out = "notice", f"the secure sum: {'; '.join(notices)}"
        return {name: own for name, own in finer.items() if own is not None}

    def _coding(self, task: Task) -> updates.UpdateCoding:
        session, roles = self._session, self._session.roles
        if not (task.sends and roles):
            return updates.UpdateCoding({}, (), (), {})
        layouts, model = reply_layouts(task.sends, roles), session.store.open(task.groups["model"])
        return updates.UpdateCoding(layouts, set(roles.parameters), session.summed_groups, model)

    def _wait(self, found: Totals, expected: Layout) -> bool:
        """Whether all have answered soundly."""
        super().totals(found.exchanges)
        for exchange in found.exchanges:
            _check_result(exchange, expected)
        return not found.failures

    def _fill_in(self, found: Totals) -> None:
        """Ask those again that lack some of the others' numbers, now with zeros in their place."""
        task, joint = found.exchanges[0].task, _joint_layout(found.exchanges)
        for place, one in enumerate(found.exchanges):
            if one.result and joint.keys() - one.result.keys():
                found.earlier.append(one)
                found.exchanges[place] = self._resend(one, layout=joint)
                if WANTED not in task.setup:
                    self._layouts[task.kind] = joint

    def _resend(self, ended: Exchange, wanted: str | None = None, **terms: Any) -> Exchange:
        """With other terms, or for the blob of what is now wanted."""
        task = replace(ended.task, after=())
        if wanted:
            task = replace(task, terms=None, setup={**task.setup, WANTED: wanted})
        elif task.terms:
            task = replace(task, terms=replace(task.terms, **terms))
        work = sorted(task.assignments, key=lambda assignment: assignment.client)
        return self._session.send(ended.site, task, work)


def _why_not_added(exchanges: Sequence[Exchange]) -> str | None:
    for exchange in exchanges:
        if exchange.answer().masks_used:
            return f"{exchange.site.label} had to work anew, and got other numbers than before"
    results = [exchange.result or {} for exchange in exchanges]
    if any(layout_of(result) != layout_of(results[0]) for result in results):
        return "the sites do not all report the same figures"
    return None if Unmasked(results).masks_cancel else "the masks did not cancel"


def _read_update(found: Totals, total: Unmasked, coding: updates.UpdateCoding) -> None:
    """The algorithm gets one update: the mean of all sites."""
    results = [result for exchange in found.exchanges for result in exchange.answer().clients]
    terms, samples = found.exchanges[0].task.terms, sum(result.samples for result in results)
    if not (samples and terms):
        return
    tensors = coding.decode(total, samples / sum(terms.samples.values()))
    for group, layout in coding.layouts.items():
        check_tensors(group, tensors[group], layout)
    scalars = {name: float(from_wide(own)[0]) for name, own in under(SCALARS, total).items()}
    clients = tuple(client for exchange in found.exchanges for client in exchange.task.clients)
    found.updates = [Update(clients, samples, tensors, scalars)]
    sums = {name: from_wide(own) for name, own in under(MEANS, total).items()}
    found.means = {name: float(own / weight) for name, (own, weight) in sums.items() if weight}


@contextmanager
def _reading_totals() -> Iterator[None]:
    """Any site can spoil a sum, and nobody can tell which."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise BadReplyError(
            f"the secure sum is malformed ({e!r}), so one of the sites sent wrong numbers. {_FIX}"
        ) from e


def _check_result(exchange: Exchange, expected: Layout) -> None:
    if exchange.reply is None or exchange.failures or exchange.reply.masks_used:
        return
    layout = layout_of(exchange.result or {})
    due = {CHECK: CHECK_SPEC, **expected}
    is_whole = all(layout.get(name) == spec for name, spec in due.items())
    has_more = any(name.startswith(updates.PREFIX) and name not in due for name in layout)
    if has_more or not is_whole or not all(map(can_be_masked, layout.values())):
        exchange.fail(BadReplyError("it does not hold the entries of the secure sum"))


def _joint_layout(exchanges: Sequence[Exchange]) -> Json:
    joint: dict[str, Spec] = {}
    for exchange in exchanges:
        for name, spec in layout_of(exchange.result or {}).items():
            if not name.startswith(updates.PREFIX) and joint.setdefault(name, spec) != spec:
                raise FedspanError(
                    f"{exchange.site.label}: its {name[:200]!r} has another shape than at the "
                    "other sites, so they cannot be added up. Give it one shape in the objective"
                )
    return layout_to_json(joint)


def _member(site: SiteSession) -> Member:
    assert site.member is not None
    return site.member


def _planned_samples(site: SiteSession) -> int:
    most = site.training.max_samples
    return sum(min(size, most or size) for size in (site.survey.train if site.survey else ()))
