"""The one ordered list of guards through which a task's results leave a site."""

from endpoint_functions.site.guards.base import Guard, LastGuard, State
from endpoint_functions.site.guards.limits import LimitGuard
from endpoint_functions.site.guards.masking import MaskGuard
from endpoint_functions.site.guards.plain import LayoutGuard, PlainGuard
from endpoint_functions.site.guards.privacy import PrivacyGuard, spent_at
from endpoint_functions.site.kind import Kind
from endpoint_functions.site.worker import Worker
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.replies import Reply


def guards_of(worker: Worker) -> list[type[Guard]]:
    site, locked = worker.site, worker.workspace.policy is not None
    in_use = {PrivacyGuard: site.privacy is not None, LayoutGuard: True, LimitGuard: locked}
    return [guard for guard, is_used in in_use.items() if is_used]


class Guards:
    """Those of one task, applied in order. `run_share` gives them to its worker."""

    def __init__(self, worker: Worker, kind: Kind) -> None:
        last = MaskGuard if worker.site.secure_sum else PlainGuard
        self.last: LastGuard = last(worker, kind)
        self._all = [*(guard(worker, kind) for guard in guards_of(worker)), self.last]
        self.safe_on_a_mean = all(guard.safe_on_a_mean for guard in self._all)

    def admit(self) -> None:
        for guard in reversed(self._all):  # the later ones look only at the task, and cost less
            guard.admit()

    def from_client(self, update: Update, state: State) -> Update:
        for guard in self._all:
            update = guard.from_client(update, state)
        return update

    def send(self, reply: Reply, position: int, update: Update, state: State) -> None:
        for guard in self._all:
            update = guard.from_site(update)
        self.last.write(reply, position, update, state)

    def from_reply(self, reply: Reply) -> Reply:
        for guard in self._all:
            reply = guard.from_reply(reply)
        worker, kind = self.last.worker, self.last.kind
        if not reply.masks_used:  # or else nothing of the work leaves
            worker.settle()
        if "spent" in kind.fields:
            reply.spent = spent_at(worker)
        return reply
