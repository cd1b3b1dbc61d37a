"""What a locked site keeps back: updates from too few samples, small cells, errors and logs."""

from collections.abc import Sequence
from dataclasses import replace

from endpoint_functions.bootstrap import log_privately
from endpoint_functions.common.errors import RefusalError
from endpoint_functions.entries import SmallCells
from endpoint_functions.site.guards.base import Guard, State
from endpoint_functions.site.worker import Worker
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.study.leaving import EVERY_REPLY
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.replies import Reply

HAS_WARNINGS = (
    "it has warnings, whose text stays at a locked site. Ask its operator to read them with "
    "`fedspan endpoint logs NAME`"
)
_FROM_TOTALS = ("_loss", "_accuracy")


class LimitGuard(Guard):
    def admit(self) -> None:
        if set(self.task.clients) - {self.worker.site.first_client}:
            raise RefusalError("its data is one client, and the task names another")
        if (policy := self.worker.workspace.policy) and self.kind.name != "ledger":
            with self.worker.timing_load():
                policy.approved.check_data(self.worker.site)

    def from_client(self, update: Update, state: State) -> Update:
        # Privacy by client has made its size 1, so it is looked up.
        check_size(self.worker, len(self.worker.samples(update.clients[0])[0]))
        return update

    def from_reply(self, whole: Reply) -> Reply:
        worker, policy = self.worker, self.worker.workspace.policy
        assert policy is not None
        allowed = {*EVERY_REPLY.fields, *self.kind.fields}
        reply = Reply(**{name: value for name, value in vars(whole).items() if name in allowed})
        warnings, notices = list(whole.notices), list[str]()
        limit = SmallCells(policy.min_count, notices.append, warnings.extend)
        for name, value in whole.entries.items():
            entry = self.kind.entries[name]
            is_for_the_pool = worker.site.secure_sum and entry.is_limited_as_total
            reply.entries[name] = value if is_for_the_pool else entry.limited(value, limit)
        reply.notices = [*kept_back(worker.workspace, warnings), *dict.fromkeys(notices)]
        if not self.kind.trains:  # a client's own metrics were worked out from every cell and score
            reply.clients = [
                replace(
                    own, metrics={n: v for n, v in own.metrics.items() if n.endswith(_FROM_TOTALS)}
                )
                for own in reply.clients
            ]
        return reply


def check_size(worker: Worker, samples: int) -> None:
    policy = worker.workspace.policy
    if policy and samples < policy.min_samples:
        raise RefusalError(
            f"an update must cover at least {policy.min_samples} different samples, and it has "
            "fewer to train on. Make it a test site, or leave it out of the study"
        )


def kept_back(workspace: Workspace, warnings: Sequence[str]) -> list[str]:
    """A warning may name a file, or count rows."""
    if warnings:
        log_privately("".join(f"Warning: {text}\n" for text in warnings), workspace.root)
    return [HAS_WARNINGS] if warnings else []
