"""What cannot be trained privately. The orchestrator asks before round 1, and each site again."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from endpoint_functions.common.errors import RefusalError
from endpoint_functions.data import Samples
from endpoint_functions.data.custom.dataset import Iterated
from endpoint_functions.objectives import Objective, name_of
from endpoint_functions.objectives.base import feeds_itself, is_pure
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.objectives.survival import Survival
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.train.settings import Training, optimizer_class

_OR_BY_CLIENT = "or protect whole clients with unit='client'"
_TRIAL_ROWS = 4


def refuse_training(privacy: Privacy, training: Training) -> None:
    reasons: dict[str, tuple[object, str]] = {
        "seconds": (
            training.seconds,
            "the number of steps would depend on the data. Give steps or epochs",
        ),
        "precision='fp16'": (
            training.precision == "fp16",
            "whether a step overflows depends on the data. Use 'bf16' or 'fp32'",
        ),
        "processes or nodes": (
            (training.processes, training.nodes) != (1, 1),
            "one process clips and adds the noise. Leave them out",
        ),
    }
    if privacy.unit == "client":
        reasons["evaluate_local"] = (
            training.evaluate_local,
            "it measures a client's own model, which has no noise. Leave it out",
        )
    else:
        reasons |= {
            "your own loop": (
                training.loop,
                f"its steps cannot be clipped. Leave out loop, {_OR_BY_CLIENT}",
            ),
            "max_samples": (
                training.max_samples,
                "each batch is drawn from all the samples. Give steps instead",
            ),
            "shuffle=False": (not training.shuffle, "batches are drawn at random. Leave it out"),
            "compile": (training.compile, "a compiled model cannot be clipped. Leave it out"),
            "loader_workers": (
                training.loader_workers,
                "the worker itself reads each sample. Leave it out",
            ),
            "LBFGS": (
                optimizer_class(training.optimizer) is torch.optim.LBFGS,
                "it reads the loss, which has no noise. Use 'sgd' or 'adam'",
            ),
        }
    for setting, (is_set, why) in reasons.items():
        if is_set:
            raise RefusalError(f"privacy cannot be combined with {setting}, because {why}")


def refuse_objective(privacy: Privacy, objective: Objective) -> None:
    if privacy.unit == "client":
        return
    if isinstance(objective, Survival):
        raise _coupling("the survival loss ranks each sample against the others")
    if isinstance(objective, LightningSteps):
        raise RefusalError(
            "privacy cannot clip a LightningModule's own steps, whose hooks and logs see the data. "
            f"Give objective= a name or a loss function, {_OR_BY_CLIENT}"
        )
    if feeds_itself(objective):
        raise RefusalError(
            f"{type(objective).__name__} makes its own batches, and privacy must draw them. Use "
            f"another objective, {_OR_BY_CLIENT}"
        )


def statistics_layers(model: nn.Module) -> list[str]:
    """The layers that, in the modes that they are in now, take statistics of their batches."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and (
            layer.training
            if layer.track_running_stats
            else isinstance(layer, nn.modules.batchnorm._BatchNorm)
        )
    ]


def refuse_model(model: nn.Module) -> None:
    """The model is in the modes in which it trains."""
    for name in statistics_layers(model):
        layer = model.get_submodule(name)
        what = f"the model's layer {name!r} is a {type(layer).__name__}"
        if not layer.track_running_stats:  # so eval() would change nothing
            raise RefusalError(f"{what}, which scales each sample by its batch. Use nn.GroupNorm")
        raise RefusalError(
            f"{what} in training mode, whose statistics of the data would leave without noise. "
            "Use nn.GroupNorm, or call eval() on that layer to keep its statistics as they are"
        )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise RefusalError(
                f"privacy adds real noise, and the model's {name} is complex. Keep it as two real "
                "parts, as torch.view_as_real gives them"
            )


def refuse_samples(samples: Samples) -> None:
    if samples.own_order is not None or isinstance(getattr(samples, "samples", samples), Iterated):
        raise RefusalError(
            "privacy draws each batch at random, which a DataLoader or an IterableDataset does not "
            f"allow. Give it a Dataset that can be indexed, {_OR_BY_CLIENT}"
        )


@torch.no_grad()
def refuse_coupling(model: nn.Module, objective: Objective, like: Any) -> None:
    """Refuse a loss that means something else for one sample alone, as a contrastive one does.

    It would be private, and learn nothing. The trial's samples are made up, in the shapes of the
    batch `like`, so that its outcome tells nothing of the data. It leaves the model in eval().
    """
    if name_of(objective) and not is_pure(objective):
        return
    generator = torch.Generator().manual_seed(0)

    def made_up(leaf: Tensor) -> Tensor:
        values = torch.rand(_TRIAL_ROWS, *leaf.shape[1:], generator=generator)
        if not leaf.is_floating_point():
            values = torch.arange(values.numel()).view(values.shape) % 3 == 0
        return values.to(leaf)

    def loss_of(rows: slice) -> float:
        return float(objective.loss(model, pytree.tree_map(lambda leaf: leaf[rows], batch)))

    model.eval()
    try:
        batch = pytree.tree_map(made_up, like)
        whole = loss_of(slice(None))
        alone = torch.tensor([loss_of(slice(row, row + 1)) for row in range(_TRIAL_ROWS)])
    except Exception:  # it takes no such samples. If it takes no real one either, training says so
        return
    if not torch.tensor(whole).isfinite():
        return
    slack = 1e-3 * abs(whole) + 1e-6
    is_mean = alone.min() - slack <= whole <= alone.max() + slack
    if not (is_mean or abs(alone.sum() - whole) <= slack):
        raise _coupling("a batch's loss is neither a mean nor the sum of its samples' own")


def _coupling(cause: str) -> RefusalError:
    return RefusalError(
        f"privacy takes each sample's gradient alone, and {cause}. Use a loss that does not couple "
        f"samples, {_OR_BY_CLIENT}"
    )
