"""What a locked site keeps back: changed data, small cells, errors and logs."""

from collections.abc import Sequence
from dataclasses import replace

from endpoint_functions.bootstrap import log_privately
from endpoint_functions.common.errors import RefusalError
from endpoint_functions.entries import SmallCells
from endpoint_functions.objectives.noised import VARIANCE
from endpoint_functions.site.guards.base import Guard
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.study.leaving import EVERY_REPLY
from endpoint_functions.wire.replies import Reply
from endpoint_functions.wire.roles import declared

HAS_WARNINGS = (
    "it has warnings, whose text stays at a locked site. Ask its operator to read them with "
    "`fedspan endpoint logs NAME`"
)
_FROM_TOTALS = ("_loss", "_accuracy")


class LimitGuard(Guard):
    def admit(self) -> None:
        if set(self.task.clients) - {self.worker.site.first_client}:
            raise RefusalError("its data is one client, and the task names another")
        listed = {group: own for group, own in self.task.sends.items() if not isinstance(own, str)}
        if listed and self.kind.name != "personalize":
            approved = declared(self.worker.learner.sends, "the learner")
            if any(approved.get(group) != own for group, own in listed.items()):
                raise RefusalError("it is asked for other tensors than its learner declares")
        if (policy := self.worker.workspace.policy) and self.kind.name != "ledger":
            with self.worker.timing_load():
                policy.approved.check_data(self.worker.site)

    def from_reply(self, whole: Reply) -> Reply:
        worker, policy = self.worker, self.worker.workspace.policy
        assert policy is not None
        allowed = {*EVERY_REPLY.fields, *self.kind.fields}
        reply = Reply(**{name: value for name, value in vars(whole).items() if name in allowed})
        profile = policy.profile
        notices = [text for text in whole.notices if text in profile.notices]
        warnings = [text for text in whole.notices if text not in notices]
        limit = SmallCells(profile.min_rows, notices.append, warnings.extend)
        for name, value in whole.entries.items():
            entry = self.kind.entries[name]
            is_for_the_pool = worker.site.secure_sum and entry.is_limited_as_total
            is_as_shown = self.kind.name in profile.answers
            if policy.is_private and entry.is_summed and not (is_as_shown or VARIANCE in value):
                raise RefusalError(
                    f"under a private study, its {name!r} cannot leave without noise"
                )
            reply.entries[name] = (
                value if is_for_the_pool or is_as_shown else entry.limited(value, limit)
            )
        # Whether there is a warning may depend on one patient.
        told = kept_back(worker.workspace, warnings) * (not policy.is_private)
        reply.notices = list(dict.fromkeys([*told, *notices]))
        if not self.kind.trains:  # a client's own metrics were worked out from every cell and score
            reply.clients = [
                replace(
                    own, metrics={n: v for n, v in own.metrics.items() if n.endswith(_FROM_TOTALS)}
                )
                for own in reply.clients
            ]
        return reply


def kept_back(workspace: Workspace, warnings: Sequence[str]) -> list[str]:
    """A warning may name a file, or count rows."""
    if warnings:
        log_privately("".join(f"Warning: {text}\n" for text in warnings), workspace.root)
    return [HAS_WARNINGS] if warnings else []
