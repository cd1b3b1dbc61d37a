"""The worker's one copy of the model, into which each client's weights are loaded in turn."""

from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn

from endpoint_functions.common.device import move_model
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.weights import accept_float32, live_tensors
from endpoint_functions.train.frozen import FrozenGuard, parts_in_eval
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
        accept_float32(self.model)
        self._tie()
        self._requires_grad: dict[str, bool] = {}
        self.reset()
        self.load(frozen)
        self.initial_kept = {name: frozen[name] for name in self.roles.kept}
        self._guard = FrozenGuard({name: self.tensors[name] for name in self.roles.frozen})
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

    def _tie(self) -> None:
        """Moving to some devices gives each name a tensor of its own."""
        tensors = live_tensors(self.model)
        for alias, name in self.roles.aliases.items():
            if tensors[alias] is not tensors[name]:
                owner, _, attribute = alias.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, tensors[name])

    def reset(self) -> None:
        """Undo what an earlier client's loop may have done beyond the values."""
        self._find_tensors()
        parameters = dict(self.model.named_parameters())
        for name, parameter in parameters.items():
            parameter.requires_grad_(self._requires_grad.setdefault(name, parameter.requires_grad))
        self.trainable = [p for p in parameters.values() if p.requires_grad]

    def _find_tensors(self) -> None:
        """A forward pass may assign a new tensor to a buffer, and a loop may do so to anything."""
        self.tensors = live_tensors(self.model)
        self.parameters = {name: self.tensors[name] for name in self.roles.parameters}

    def arrange(self, *, channels_last: bool) -> None:
        """Set the memory format of convolution weights, which activations then follow."""
        if channels_last == self.channels_last:
            return
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter):
                arranged = torch.empty_like(module.weight, memory_format=layout)
                module.weight.data = arranged.copy_(module.weight.data)
        self.channels_last = channels_last

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        for name, tensor in weights.items():
            own = self.tensors[name]
            if own.shape != tensor.shape:  # an earlier client resized it, and was refused
                own.data = own.new_empty(tensor.shape)
            own.copy_(tensor)

    def current(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Views of the named tensors, valid until the next client is loaded."""
        return {name: self.tensors[name].detach() for name in names}

    def train(self, form: nn.Module) -> None:
        """Put the model, or a faster form of it, in training mode, but for what stays in eval."""
        form.train()
        for part in self._staying_in_eval:
            part.eval()

    def rest(self) -> None:
        """Let go of what only a task needs."""
        self.model.zero_grad()

    def after_training(self) -> None:
        """Find the tensors again, and refuse a change that the update could not carry."""
        self._find_tensors()
        self._guard.check(self.tensors)
        advice = "Run one batch through the model before the run"
        for name in self.tensors.keys() - self._names:
            if isinstance(self.tensors[name], nn.Parameter):
                raise FedspanError(f"{name} was made in training, so it is not trained. {advice}")
        for name, spec in (*self.roles.shared.items(), *self.roles.kept.items()):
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


def has_hooks(module: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))
