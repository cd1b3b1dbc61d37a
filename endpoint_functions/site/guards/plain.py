"""What every site does to its updates, and how one writes them outside a secure sum."""

import math
from dataclasses import replace

from endpoint_functions.common.device import download
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.site.guards.base import Guard, LastGuard, State
from endpoint_functions.site.kind import Kind
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.mean import Update, check_tensors
from endpoint_functions.wire.patch import write_patch
from endpoint_functions.wire.replies import Reply, UpdateHeader
from endpoint_functions.wire.tensors import write_tensors

_RESIDUAL = "_residual:"


class LayoutGuard(Guard):
    """Here a fault is one client's. After the mean it would be the whole site's."""

    safe_on_a_mean = True

    def from_client(self, update: Update, state: State) -> Update:
        groups = {}
        for group, tensors in update.tensors.items():
            # Arithmetic may have changed a dtype or the order.
            layout = self.worker.layouts[group]
            known = {n: tensors[n].detach().to(s.dtype) for n, s in layout.items() if n in tensors}
            groups[group] = known | {name: tensors[name] for name in tensors if name not in layout}
            check_tensors(group, groups[group], layout)
        refuse_infinite_loss(*update.scalars.values())
        return replace(update, tensors=groups)

    def from_site(self, update: Update) -> Update:
        return replace(update, tensors={g: download(own) for g, own in update.tensors.items()})


class PlainGuard(LastGuard):
    safe_on_a_mean = True

    def write(self, reply: Reply, position: int, update: Update, state: State) -> None:
        """What a lossy codec leaves out goes into `state` for next time."""
        task, workspace = self.task, self.worker.workspace
        names = {group: task.reply_blob(position, group) for group in update.tensors}
        for group, tensors in update.tensors.items():
            if task.raw:
                write_tensors(workspace.blob(names[group]), tensors)
                continue
            left_out = write_patch(
                workspace.blob(names[group]),
                tensors,
                workspace.tensors(task.model_of(position)) if group == "model" else {},
                codecs_for(task.compression)[1],
                exact=self.worker.job.roles.buffers,
                residual=download(state.get(_RESIDUAL + group, {})),
            )
            if left_out:
                state[_RESIDUAL + group] = left_out
        reply.blobs += names.values()
        reply.updates.append(header_of(update, position))

    def from_reply(self, reply: Reply) -> Reply:
        return written(reply, self.kind)


def written(reply: Reply, kind: Kind) -> Reply:
    """With its entries as JSON."""
    entries = {name: kind.entries[name].write(value) for name, value in reply.entries.items()}
    return replace(reply, entries=entries)


def header_of(update: Update, position: int) -> UpdateHeader:
    clients, scalars = list(update.clients), dict(update.scalars)
    return UpdateHeader(position, clients, update.samples, scalars, list(update.tensors))


def refuse_infinite_loss(*values: float) -> None:
    if not all(map(math.isfinite, values)):
        raise FedspanError(
            "its loss is NaN or infinite. Lower the learning rate, or look for such values in "
            "its data"
        )
