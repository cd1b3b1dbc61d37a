"""The worker's copy of the model, into which each client's weights are loaded in turn."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from endpoint_functions.common.capabilities import capabilities
from endpoint_functions.common.device import move_model
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.tensor_hooks import reserve_hook_numbers
from endpoint_functions.common.weights import accept_float32, live_tensors
from endpoint_functions.models.copies import deep_copy
from endpoint_functions.train.attributes import Attributes
from endpoint_functions.train.frozen import FrozenGuard, parts_in_eval
from endpoint_functions.train.replay import Replayer
from endpoint_functions.wire.roles import TensorRoles
from endpoint_functions.wire.tensors import Tensors


class ModelParts(Protocol):
    """A model, and the role of each of its tensors. A job is one."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def roles(self) -> TensorRoles: ...


class Replica:
    """The model on the device, into which one client's weights are loaded after another's.

    A worker keeps one between tasks, and the orchestrator one for its own test data. It owns the
    model, which it changes in place, and checks that training left the frozen tensors alone.
    """

    def __init__(self, parts: ModelParts, frozen: Tensors, device: torch.device) -> None:
        self.roles, self.device = parts.roles, device
        self.model = move_model(parts.model, device)
        reserve_hook_numbers(self.model)
        accept_float32(self.model)
        self._tie()
        self._trained = {name for name, own in self.model.named_parameters() if own.requires_grad}
        self._find_tensors()
        self.load(frozen)
        self.initial_kept = {name: frozen[name] for name in self.roles.kept}
        self.travelling = {**self.roles.shared, **self.roles.kept}
        self._names = set(self.tensors)
        in_eval = list(parts_in_eval(self.model))
        self._staying_in_eval = [part for _, part, stays in in_eval if stays]
        self.taken_out_of_eval = [name for name, _, stays in in_eval if not stays]
        modules = list(self.model.modules())
        self.has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in modules)
        self.has_sparse_gradients = any(getattr(m, "sparse", False) is True for m in modules)
        has_convolutions = any(isinstance(m, nn.Conv2d) for m in modules)
        self.suits_channels_last = has_convolutions and not self.roles.frozen
        self.channels_last = False
        self._begin()

    def _begin(self) -> None:
        """Note the model as every client is to find it."""
        self._sets_only_modes = False
        self.train(self.model)
        self._sets_only_modes = all(
            type(own).train is nn.Module.train for own in self.model.modules()
        )
        self._guard = FrozenGuard({name: self.tensors[name] for name in self.roles.frozen})
        self.attributes = Attributes(self.model, self.tensors, self.device)
        self.replayer: Replayer | None = None
        self.copies: list[Replica] = []
        self.most_lanes: int | None = None

    def copy(self) -> "Replica":
        """For another lane. It shares the frozen tensors."""
        self.reset()
        twin = copy.copy(self)
        vars(twin).pop("pooling_first", None)
        memo: dict[int, Any] = {
            id(self.tensors[name]): self.tensors[name] for name in self.roles.frozen
        }
        twin.model = deep_copy(self.model, memo)
        twin._staying_in_eval = [memo[id(part)] for part in self._staying_in_eval]
        for module in twin.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        twin._find_tensors()
        twin._begin()
        return twin

    def _tie(self) -> None:
        """Moving to some devices gives each name a tensor of its own."""
        tensors = live_tensors(self.model)
        for alias, name in self.roles.aliases.items():
            if tensors[alias] is not tensors[name]:
                owner, _, attribute = alias.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, tensors[name])

    def reset(self, attributes: Tensors | None = None) -> None:
        """Undo what an earlier client did beyond the weights, and redo what this one has done."""
        if self.attributes.reset(attributes):
            self._find_tensors()
        for parameter in self.trainable:
            parameter.grad = None

    def _find_tensors(self) -> None:
        """A forward pass may assign a new tensor to a buffer, and a loop may do so to anything."""
        self.tensors = live_tensors(self.model)
        self.parameters = {name: self.tensors[name] for name in self.roles.parameters}
        self.trainable = [
            own for name, own in self.model.named_parameters() if name in self._trained
        ]
        vars(self).pop("pooling_first", None)

    def arrange(self, *, channels_last: bool) -> None:
        """Set the memory format of convolution weights, which activations then follow."""
        if channels_last == self.channels_last:
            return
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter):
                _lay_out(module.weight, layout)
        self.channels_last = channels_last

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        pairs = [(self.tensors[name], tensor) for name, tensor in weights.items()]
        by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for own, tensor in pairs:
            if own.shape != tensor.shape:  # an earlier client resized it, and was refused
                own.data = own.new_empty(tensor.shape)
            targets, sources = by_type.setdefault(own.dtype, ([], []))
            targets.append(own)
            sources.append(tensor)
        for targets, sources in by_type.values():  # a GPU copies those of one type at once
            if capabilities(self.device).batched_operations:
                torch._foreach_copy_(targets, sources)
            else:
                for own, tensor in zip(targets, sources, strict=True):
                    own.copy_(tensor)

    def current(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Views of the named tensors, valid until the next client is loaded."""
        return {name: self.tensors[name].detach() for name in names}

    def train(self, form: nn.Module) -> None:
        """Put the model, or a faster form of it, in training mode, but for what stays in eval."""
        if self._sets_only_modes and form.training and self.attributes.is_as_noted():
            return
        form.train()
        for part in self._staying_in_eval:
            part.eval()

    def rest(self) -> None:
        """Let go of what only a task needs."""
        for replica in (self, *self.copies):
            for tensor in replica.tensors.values():
                tensor.grad = None

    def after_training(self) -> None:
        """Find the tensors again, and refuse a change that the update could not carry."""
        if not self.attributes.is_as_noted():
            self._find_tensors()
        self._guard.check(self.tensors)
        advice = "Run one batch through the model before the run"
        for name in self.tensors.keys() - self._names:
            if isinstance(self.tensors[name], nn.Parameter):
                raise FedspanError(f"{name} was made in training, so it is not trained. {advice}")
        for name, spec in self.travelling.items():
            if self.tensors[name].shape != spec.shape:
                raise FedspanError(
                    f"{name} changed its shape in training, so it has no mean. {advice}, or "
                    "register a cache with persistent=False"
                )

    @cached_property
    def pooling_first(self) -> nn.Module:
        """The same function, with each max-pool before its ReLU, which then has less to do.

        It saves a fifth of a step of LeNet-5 on a CPU.
        """
        if type(self.model) is not nn.Sequential or has_hooks(self.model):
            return self.model
        layers = list(self.model)
        for i in range(1, len(layers) - 1):
            relu, pool = layers[i : i + 2]
            is_pair = type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d
            if is_pair and not (pool.return_indices or has_hooks(relu) or has_hooks(pool)):
                layers[i : i + 2] = pool, relu
        return nn.Sequential(*layers)

    @cached_property
    def compiled(self) -> nn.Module:
        return torch.compile(self.model)  # type: ignore[return-value]


def _lay_out(weight: nn.Parameter, layout: torch.memory_format) -> None:
    """Where it can, within the same memory, whose address a graph may hold."""
    arranged = torch.empty_like(weight, memory_format=layout).copy_(weight.data)
    is_packed = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    if is_packed and capabilities(weight.device).graphs:
        arranged = weight.data.as_strided(weight.shape, arranged.stride()).copy_(arranged)
    weight.data = arranged


def has_hooks(module: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))
