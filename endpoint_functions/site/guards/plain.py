"""What every site does to its updates, and how one writes them outside a secure sum."""

import math
from dataclasses import replace
from functools import partial

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.site.guards.base import Guard, LastGuard, State
from endpoint_functions.site.kind import Kind
from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.codecs.lossy import residual_layout
from endpoint_functions.wire.mean import Update, check_tensors
from endpoint_functions.wire.patch import write_patch
from endpoint_functions.wire.replies import Reply, UpdateHeader
from endpoint_functions.wire.tensors import (
    Group,
    TensorFile,
    layout_of,
    on_cpu,
    write_tensors,
    writing_group,
)

_RESIDUAL = "_residual:"


class LayoutGuard(Guard):
    """Here a fault is one client's. After the mean it would be the whole site's."""

    safe_on_a_mean = True

    def from_client(self, update: Update, state: State) -> Update:
        groups = {}
        for group, tensors in update.tensors.items():
            # Arithmetic may have changed a dtype or the order.
            layout = self.worker.layouts[group]
            if not isinstance(tensors, TensorFile):
                known = {
                    n: tensors[n].detach().to(s.dtype) for n, s in layout.items() if n in tensors
                }
                tensors = known | {name: tensors[name] for name in tensors if name not in layout}
            check_tensors(group, tensors, layout)
            groups[group] = tensors
        refuse_infinite_loss(*update.scalars.values())
        return replace(update, tensors=groups)

    def from_site(self, update: Update) -> Update:
        if self.task.compression and not self.worker.site.secure_sum:  # codecs work on the device
            return update
        return replace(update, tensors={g: on_cpu(own) for g, own in update.tensors.items()})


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
            codec, exact = codecs_for(task.compression)[1], self.worker.job.roles.buffers
            if not isinstance(task.sends[group], str):  # a learner's own, such as counts
                exact = frozenset(tensors)
            base = workspace.tensors(task.model_of(position)) if group == "model" else {}
            code = partial(write_patch, workspace.blob(names[group]), tensors, base, codec)
            carried, owed = residual_layout(layout_of(tensors), exact), _RESIDUAL + group
            if not (codec.lossy and carried):
                code(exact=exact)
                continue
            draft = self.worker.draft()
            with writing_group(draft, owed, carried) as put:
                code(exact=exact, residual=state.get(owed), put_residual=put)
            state[owed] = Group(TensorFile(draft, trusting=True), owed)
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
