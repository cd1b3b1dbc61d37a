"""Replaying a step's forward and backward pass, so that Python need not issue each kernel.

The optimizer, the scheduler, clipping and a learner's correction stay ordinary Python. A shape of
batch first takes ordinary steps, of which the gate watches one. Then its step is captured as a
graph, which is compared with an ordinary step at first and now and then.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.bootstrap import raise_if_timed_out
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.train.gate import StaysOnDevice, watching
from endpoint_functions.train.snapshot import Snapshot
from endpoint_functions.train.streams import Stream

ORDINARY_STEPS = 2
"""Of each shape. Libraries set themselves up in the first, and the gate watches the last."""
RARE_STEPS = 6
"""The same for further shapes, such as those of last batches, which may never repay a capture."""
MOST_GRAPHS, MOST_WASTED, REPAID_AFTER = 32, 16, 20
COMPARED_EVERY = 1024
"""Replays of a graph. Its first and its second are compared too."""
STEPS_AHEAD = 64
"""Of the GPU, so that the clock and the deadline still mean something."""

Backward = Callable[..., Tensor]
"""Adds a step's gradients to the parameters, and returns its loss."""


class ReplayError(Exception):
    """Something went wrong in the middle of a step, so the turn must start over without replay."""


@dataclass
class Verdict:
    """What the lanes of one model have found out."""

    objection: str | None = None
    has_replayed: bool = False
    wasted: int = 0
    """Graphs that a change to the model outdated before they had repaid their capture."""


@dataclass
class _Graph:
    snapshot: Snapshot
    used: list[Tensor]
    addresses: list[int]
    checked_at: int = -1
    replays: int = 0
    replay: Callable[[], None] | None = None
    inputs: Sequence[Tensor] = ()
    loss: Any = None
    gradients: Sequence[Tensor | None] = ()


class Replayer:
    """The graphs of one copy of the model, and the stream that they run on."""

    def __init__(self, stream: Stream, device: torch.device, verdict: Verdict) -> None:
        self.stream, self.verdict, self._device = stream, verdict, device
        self.is_entered = False
        self.may_be_copied = False
        """Whether a step has been replayed, and a copy of the model would be a whole one."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._outdated: list[_Graph] = []
        self._seen = Counter[Hashable]()
        self._gradients: dict[Hashable, Tensor] = {}
        self._python_ran = self._replays = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._outdated:
            self.forget()
        self.is_entered = True
        try:
            with self.stream.entered():
                yield
        finally:
            self.is_entered = False

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def forget(self) -> None:
        """Not within `entered`."""
        self.stream.forget_graphs()
        self._graphs, self._outdated, self._gradients, self.may_be_copied = {}, [], {}, False
        self._seen.clear()

    def for_fit(
        self,
        backward: Backward,
        *,
        roots: Mapping[str, object],
        parameters: Sequence[Tensor],
        buffers: Sequence[Tensor],
        settings: Hashable,
        is_guarded: bool,
        is_timed: bool,
        tolerance: float,
    ) -> Backward:
        """`backward`, for parameters without gradients, replayed wherever it can be.

        `roots` are the "model" and whatever else its Python reads. `is_guarded` says that the
        user's code runs between steps, and may change or keep anything.
        """
        self._python_ran += 1
        fit = _Fit(backward, roots, parameters, buffers, tolerance)

        def step(*arguments: Any) -> Tensor:
            inputs: list[Tensor] = []
            shape = _outline(arguments, inputs)
            if self.verdict.objection or shape is None:
                return backward(*arguments)
            if is_guarded:
                self._python_ran += 1
                if any(own.grad is not None for own in parameters):
                    self.verdict.objection = "its optimizer's zero_grad() leaves gradients"
                    return backward(*arguments)
            key = settings, shape
            graph = self._graphs.get(key)
            if graph is None or (graph.checked_at != self._python_ran and not self._holds(key)):
                return self._ordinary(key, fit, arguments, inputs)
            graph.replays += 1
            if graph.replays <= 2 or graph.replays % COMPARED_EVERY == 0:
                return self._compared(graph, fit, arguments, inputs)
            self._replays += 1
            if is_timed or self._replays % STEPS_AHEAD == 0:
                self.stream.catch_up()
            with self._starting_over():
                loss = _replay(graph, inputs)
            for parameter, gradient in zip(parameters, graph.gradients, strict=True):
                parameter.grad = (
                    gradient.clone() if is_guarded and gradient is not None else gradient
                )
            return loss

        return step

    def _holds(self, key: Hashable) -> bool:
        """Whether all that a graph's Python read is still as it was. If not, it is made anew."""
        graph = self._graphs[key]
        name = graph.snapshot.first_change()
        if name is None and _addresses(graph.snapshot) == graph.addresses:
            graph.checked_at = self._python_ran
            return True
        self.verdict.wasted += graph.replays < REPAID_AFTER
        if self.verdict.wasted >= MOST_WASTED:
            self.verdict.objection = f"{name or 'a tensor of the model'} keeps changing"
        self._outdated.append(self._graphs.pop(key))  # the GPU may still be running it
        del self._seen[key]
        return False

    def _ordinary(self, key: Hashable, fit: "_Fit", arguments: Any, inputs: list[Tensor]) -> Tensor:
        self._python_ran += 1
        if len(self._graphs) + len(self._outdated) >= MOST_GRAPHS:
            return fit.backward(*arguments)
        if len(self._seen) > 100 * MOST_GRAPHS:  # as with texts of every length
            self._seen.clear()
        self._seen[key] += 1
        if self._seen[key] < (RARE_STEPS if self._graphs else ORDINARY_STEPS):
            return fit.backward(*arguments)
        rule = StaysOnDevice(self._device, [*fit.buffers, *inputs])
        with self._starting_over(), watching(fit.roots, rule) as watch:
            loss = fit.backward(*arguments)
        if watch.objection:
            self.verdict.objection = watch.objection
        else:
            used = [*rule.used.values(), *(buffer.detach() for buffer in fit.buffers)]
            self._graphs[key] = _Graph(watch.snapshot, used, _addresses(watch.snapshot))
        return loss

    def _compared(self, graph: _Graph, fit: "_Fit", arguments: Any, inputs: list[Tensor]) -> Tensor:
        """Replay the step, take it back, and take it in the ordinary way."""
        with self._starting_over():
            if graph.replay is None:
                with self._taken_back(fit):
                    self._capture(graph, fit, arguments, inputs)
            with self._taken_back(fit):
                replayed = [[_replay(graph, inputs)], graph.gradients, _copies(fit.buffers)]
            loss = fit.backward(*arguments)
            ordinary = [[loss], [own.grad for own in fit.parameters], fit.buffers]
            for name, one, other in zip(
                ("loss", "gradient", "buffers"), replayed, ordinary, strict=True
            ):
                if not _agree(one, other, fit.tolerance):  # type: ignore[arg-type]
                    raise ReplayError(f"a replayed step's {name} differed from an ordinary one's")
        if graph.replays == 1:
            self.verdict.has_replayed = True
            self.may_be_copied = not _leads_back(graph.snapshot, fit.roots["model"])
        return loss

    def _capture(self, graph: _Graph, fit: "_Fit", arguments: Any, inputs: list[Tensor]) -> None:
        graph.inputs = _copies(inputs)
        own_arguments = _filled(arguments, iter(graph.inputs))

        def step() -> Tensor:
            loss = fit.backward(*own_arguments)
            found = [own.grad for own in fit.parameters]
            graph.gradients = [
                None if gradient is None else self._gradient_of(own)
                for own, gradient in zip(fit.parameters, found, strict=True)
            ]
            kept, made = (
                [own for own in side if own is not None] for side in (graph.gradients, found)
            )
            torch._foreach_copy_(kept, made)
            for own in fit.parameters:
                own.grad = None
            return loss

        graph.replay, graph.loss = self.stream.capture(step)

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        """All the lane's graphs write to the same one, which is made before any capture."""
        key = id(parameter), parameter.shape, parameter.stride(), parameter.dtype
        if key not in self._gradients:
            self._gradients[key] = torch.empty_like(parameter)
        return self._gradients[key]

    @contextmanager
    def _taken_back(self, fit: "_Fit") -> Iterator[None]:
        before = _copies(fit.buffers)
        with self.stream.undrawn():
            yield
        for buffer, value in zip(fit.buffers, before, strict=True):
            buffer.detach().copy_(value)

    @contextmanager
    def _starting_over(self) -> Iterator[None]:
        """If the error is the model's own, the ordinary steps will meet it again."""
        try:
            yield
        except FedspanError:
            raise
        except Exception as error:
            raise_if_timed_out(error)
            cause = str(error).strip().partition("\n")[0][:200]
            if not isinstance(error, ReplayError):  # only CUDA's words are sure to quote no data
                is_cudas = isinstance(error, RuntimeError) and "cuda" in cause.lower()
                cause = f"replaying them raised {type(error).__name__}" + f" ({cause})" * is_cudas
            self.verdict.objection = cause
            raise ReplayError(self.verdict.objection) from error


@dataclass(frozen=True)
class _Fit:
    backward: Backward
    roots: Mapping[str, object]
    parameters: Sequence[Tensor]
    buffers: Sequence[Tensor]
    tolerance: float


def _replay(graph: _Graph, inputs: list[Tensor]) -> Tensor:
    assert graph.replay is not None
    for own, given in zip(graph.inputs, inputs, strict=True):
        own.copy_(given)
    graph.replay()
    loss: Tensor = graph.loss.clone()  # the lane's graphs share their memory
    return loss


def _leads_back(watched: Snapshot, model: object) -> bool:
    """Whether a closure or a global leads to a part of the model, as it would in a copy too."""
    own = Snapshot()
    own.add(model, "model")
    parts = (
        part for part in own.objects.values() if isinstance(part, nn.Module | Tensor | dict | list)
    )
    return not watched.outside.isdisjoint(map(id, parts))


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _addresses(snapshot: Snapshot) -> list[int]:
    return [own.data_ptr() for own in snapshot.tensors.values() if own.layout == torch.strided]


def _outline(value: Any, tensors: list[Tensor]) -> Hashable | None:
    """Equal for batches that one graph serves, or None if none can. It gathers their tensors."""
    kind: Any = type(value)
    if kind is Tensor:
        tensors.append(value)
        return (
            None
            if value.requires_grad or value.is_sparse
            else (value.shape, value.stride(), value.dtype)
        )
    if kind in (tuple, list, dict):
        parts = [_outline(item, tensors) for item in (value.values() if kind is dict else value)]
        return None if None in parts else (kind, *parts, *(value if kind is dict else ()))
    return (kind, value) if value is None or kind in (int, float, bool, str) else None


def _filled(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same batch of other tensors."""
    if type(value) is dict:
        return {key: _filled(item, tensors) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_filled(item, tensors) for item in value])
    return next(tensors) if type(value) is Tensor else value


def _agree(found: Sequence[Tensor | None], due: Sequence[Tensor | None], tolerance: float) -> bool:
    """As whole vectors, since some parts, as a bias's gradient before a norm, are only rounding."""
    if [own is None for own in found] != [own is None for own in due]:
        return False
    sizes = []
    for one, other in zip(found, due, strict=True):
        if one is None or other is None:
            continue
        if not (one.is_floating_point() or one.is_complex()):
            if not torch.equal(one, other):
                return False
            continue
        pair = (one - other, other)
        sizes.append(torch.stack([own.abs().double().square().sum() for own in pair]))
    error, size = torch.stack(sizes).sum(0).sqrt().tolist() if sizes else (0, 0)
    return bool(error <= tolerance * size or not size < torch.inf)  # fp16 may overflow in both
