"""A model as files that torch alone can load, and the proof that they give the same model."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.seeding import seeded
from endpoint_functions.models.deepspeech import DeepSpeech
from endpoint_functions.wire.messages import Json
from orchestrator.results.model_building import own_copy
from orchestrator.results.predicting import call
from orchestrator.results.standalone import networks
from orchestrator.results.standalone.outputs import main_output

TOLERANCE = 1e-3
"""Of an output's largest value."""
BY_HAND = (
    "Hand over its code with the run's model.safetensors and run.json, whose schema has its "
    "classes and preprocessing"
)
_NO_RUNS_SEED = 0x9E3779B9
"""With the run's own, a loader that draws part of the model would happen to be right."""
_WEIGHTS = "`weights.pt`, a state dict for the network that `predict.py` builds"

Pairs = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Network:
    """What was written, and how the script gets it back."""

    load: Callable[[], Any]
    trial: Callable[[Any], Pairs]  # the outputs of what was loaded, each with the model's own
    files: str  # for the card
    libraries: tuple[str, ...] = ()  # beyond torch
    settings: Json = field(default_factory=dict)  # what `load` needs, for preprocessing.json
    dtype: str = "float32"  # of its input
    generation: str | None = None  # Python that generates text with it
    only_generates: bool = False  # as an encoder-decoder, which has no scores for a text alone


def difference(network: Network, folder: Path) -> str | None:
    """How the network that the folder's own script loads differs from the model, if it does."""
    try:
        with seeded(_NO_RUNS_SEED):
            loaded = runpy.run_path(str(folder / "predict.py"))[network.load.__name__]()
            pairs = network.trial(loaded)
    except Exception as error:  # each library has errors of its own
        return f"it fails ({_first_line(error)})"
    for theirs, own in pairs:
        if theirs.shape != own.shape:
            return f"it gives the shape {tuple(theirs.shape)} for {tuple(own.shape)}"
        theirs, own = (side.cpu().double().nan_to_num(0, 0, 0) for side in (theirs, own))
        if own.numel() and (gap := (theirs - own).abs().max()) > TOLERANCE * own.abs().max():
            return f"its outputs are up to {gap:.3g} from the model's"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def save(model: nn.Module, info: Json, folder: Path) -> Network:
    # torch.export cannot follow these two, whose shapes depend on the values of their inputs.
    if type(model) is DeepSpeech:
        sizes = {
            "bands": model.convolution.in_channels,
            "outputs": info["schema"]["outputs"],
            "width": model.recurrent.hidden_size,
            "layers": model.recurrent.num_layers,
        }
        _save_weights(model, folder)

        def on_a_clip(loaded: nn.Module) -> Pairs:
            clip = torch.rand(1, sizes["bands"], 40), [40]
            return [(loaded(*clip)[0], own_copy(model).float()(*clip)[0])]

        return Network(networks.load_deepspeech, on_a_clip, _WEIGHTS, settings={"arguments": sizes})
    if info["model"] and type(model).__module__.startswith("torchvision.models.detection"):
        _save_weights(model, folder)
        settings = {"arguments": _detector_arguments(model, info)}

        def on_an_image(loaded: Any) -> Pairs:
            """It may find no box, so its features are compared too."""
            images = torch.rand(1, 3, 320, 320)
            both: list[Any] = [loaded, own_copy(model).float()]
            theirs, own = (
                [*each.backbone(images).values(), each(images)[0]["scores"][:1]] for each in both
            )
            return list(zip(theirs, own, strict=True))

        return Network(networks.load_detector, on_an_image, _WEIGHTS, ("torchvision",), settings)
    return _save_traced(own_copy(model), info["schema"], folder)


def _save_weights(model: nn.Module, folder: Path) -> None:
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.save(weights, folder / "weights.pt")


def _detector_arguments(model: Any, info: Json) -> Json:
    name, options = info["model"]["name"].lower(), dict(info["model"]["options"])
    if not name.startswith("ssd"):  # whose size is fixed
        options |= {"min_size": model.transform.min_size, "max_size": model.transform.max_size}
    return {
        "name": name,
        "num_classes": options.pop("outputs", info["schema"]["outputs"]),
    } | options


class _OnTensors(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return main_output(call(self.model, inputs))


class _OnTokens(_OnTensors):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:  # type: ignore[override]
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        by_name = "input_ids" in type(self.model).forward.__code__.co_varnames
        return main_output(call(self.model, inputs if by_name else input_ids))


def _save_traced(model: nn.Module, schema: Json, folder: Path) -> Network:
    if "context" not in schema and "shape" not in schema:
        raise FedspanError(
            f"only a model whose input is one tensor, or text, can be exported. {BY_HAND}"
        )
    wrapped = _OnTokens(model) if "context" in schema else _OnTensors(model)
    dtype = _input_type(wrapped, schema)
    try:
        with seeded(0):
            program = _traced(wrapped.eval(), schema, dtype)
    except Exception as error:  # tracing runs the user's code
        cause = _first_line(error)
        raise FedspanError(
            f"torch.export cannot follow this model for any batch size ({cause}). {BY_HAND}"
        ) from error
    for node in program.graph.nodes:  # they hold paths and source lines of this machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "model.pt2")
    files = "`model.pt2`, a `torch.export` program for any batch size"

    def on_other_sizes(loaded: nn.Module) -> Pairs:
        """An axis that the model's code has pinned shows only on those."""
        examples = (_example(schema, dtype, size) for size in (1, 3))
        return [(loaded(*example), wrapped(*example)) for example in examples]

    return Network(
        networks.load_traced, on_other_sizes, files, dtype=str(dtype).removeprefix("torch.")
    )


def _input_type(wrapped: nn.Module, schema: Json) -> torch.dtype:
    """A Dataset does not say whether its inputs are whole numbers, as an embedding needs."""
    if schema.get("given"):
        try:
            wrapped(torch.zeros(2, *schema["shape"]))
        except RuntimeError:
            return torch.int64
    return torch.float32


def _traced(wrapped: nn.Module, schema: Json, dtype: torch.dtype) -> torch.export.ExportedProgram:
    free = torch.export.Dim.AUTO
    axes = {0: free, 1: free} if "context" in schema else {0: free}
    example = _example(schema, dtype, 2)
    return torch.export.export(wrapped, example, dynamic_shapes=[axes] * len(example), strict=False)


def _example(schema: Json, dtype: torch.dtype, size: int) -> tuple[Tensor, ...]:
    if "context" in schema:
        length = min(size + 1, schema["context"])
        tokens = torch.randint(schema["tokenizer"]["vocabulary"], (size, length))
        return tokens, torch.ones_like(tokens)
    return (torch.rand(size, *schema["shape"]).to(dtype),)
