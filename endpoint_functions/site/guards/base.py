"""What a guard may do to a task and to its results."""

from typing import ClassVar

from endpoint_functions.site.kind import Kind
from endpoint_functions.site.worker import Worker
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.wire.mean import Update
from endpoint_functions.wire.replies import Reply
from endpoint_functions.wire.tensors import Tensors

State = dict[str, Tensors]


class Guard:
    """One protection during one task. Each method may raise, and then nothing leaves."""

    safe_on_a_mean: ClassVar[bool] = False
    """Whether `from_client` may get several clients' mean. If not, they train one at a time."""

    def __init__(self, worker: Worker, kind: Kind) -> None:
        self.worker, self.kind, self.task = worker, kind, worker.task

    def admit(self) -> None:
        """Before any work."""

    def from_client(self, update: Update, state: State) -> Update:
        """A client's update, and what it will keep for its next turn."""
        return update

    def from_site(self, update: Update) -> Update:
        """An update that is to leave: the mean of the site's clients, or a single one's."""
        return update

    def from_reply(self, reply: Reply) -> Reply:
        """All the site's shares, once they are merged."""
        return reply


class LastGuard(Guard):
    """It writes what leaves: plainly, or with masks on."""

    @property
    def shares(self) -> Workspace:
        """Where workers leave their shares for the last of them."""
        return self.worker.workspace

    def write(self, reply: Reply, position: int, update: Update, state: State) -> None:
        """Make an update part of the reply. `state` is its client's, or the site's own."""
        raise NotImplementedError
