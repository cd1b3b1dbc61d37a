"""A site's setup and a job as JSON, from which the site builds them.

Built-in models, learners, objectives, training and data go by name and options. Whatever else a
user gave is code: the description holds {"code": N} in its place, and names by its SHA-256 the one
package whose Nth item it is. A description without code opens no package, and unpickles nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.names import import_by_name
from endpoint_functions.common.seeding import seeded
from endpoint_functions.common.values import from_json, to_json
from endpoint_functions.common.weights import live_tensors
from endpoint_functions.data.as_json import data_from_json, data_to_json
from endpoint_functions.job.parts import Job, SiteSetup
from endpoint_functions.learners.catalog import LEARNERS
from endpoint_functions.models import Model, build_model
from endpoint_functions.models.backbone import FrozenBackbone
from endpoint_functions.models.copies import weightless
from endpoint_functions.objectives import OBJECTIVES, Objective
from endpoint_functions.objectives.lightning import LightningSteps
from endpoint_functions.privacy.settings import Plan, Privacy
from endpoint_functions.train.settings import Training, Unset
from endpoint_functions.wire.messages import Json
from endpoint_functions.wire.roles import TensorRoles

FORMAT = 1

LoadCode = Callable[[str], Sequence[Any]]
"""Gives the items of the package that has this SHA-256."""

_BUILT_IN = {"learners": LEARNERS, "objectives": OBJECTIVES}


def site_to_json(setup: SiteSetup) -> tuple[Json, list[Any]]:
    """The description, and the user's objects that it refers to. Their hash goes under "code"."""
    code: list[Any] = []
    encode = partial(_encode, code=code)
    description = {
        "format": FORMAT,
        "data": data_to_json(setup.clients, encode),
        "first_client": setup.first_client,
        "training": {
            name: encode(value)
            for name, value in vars(setup.training).items()
            # A LightningModule keeps its optimizer unless one of these was given.
            if not (isinstance(value, Unset) and isinstance(setup.objective, LightningSteps))
        },
        "objective": _by_name("objectives", setup.objective) or encode(setup.objective),
        "learner": _by_name("learners", setup.learner) or encode(setup.learner),
        "device": setup.device,
        "trains": setup.trains,
        "pools_clients": setup.pools_clients,
        "secure_sum": setup.secure_sum,
        "privacy": setup.privacy and setup.privacy.to_json(),
        "privacy_plan": setup.privacy_plan and vars(setup.privacy_plan),
    }
    return description, code


def read_site(description: Json, load_code: LoadCode) -> SiteSetup:
    decode = _decoder(description, load_code)
    privacy, plan = description.get("privacy"), description.get("privacy_plan")
    return SiteSetup(
        clients=data_from_json(description["data"], decode),
        first_client=description["first_client"],
        training=Training(**{name: decode(v) for name, v in description["training"].items()}),
        objective=_build("objectives", description["objective"], decode),
        learner=_build("learners", description["learner"], decode),
        device=description["device"],
        trains=description["trains"],
        pools_clients=description["pools_clients"],
        secure_sum=description.get("secure_sum", False),
        privacy=None if privacy is None else Privacy.from_json(privacy),
        privacy_plan=None if plan is None else Plan(**plan),
    )


def job_to_json(job: Job) -> tuple[Json, list[Any]]:
    """The description, and the user's model if it has one."""
    code: list[Any] = []
    if job.named:
        model = {"name": job.named.name, "options": job.named.options}
    else:
        model = _encode(job.model, code)
    description = {
        "format": FORMAT,
        "model": model,
        "tensors": job.roles.to_json(),
        "schema": job.schema,
        "seed": job.seed,
        "backbone": job.backbone and job.backbone.hashes,
    }
    return description, code


def read_job(
    description: Json, load_code: LoadCode, objective: Objective, *, sharded: bool = False
) -> Job:
    decode, model = _decoder(description, load_code), description["model"]
    roles, schema = TensorRoles.from_json(description["tensors"]), description["schema"]
    seed = description["seed"]
    if "name" not in model:
        return Job(decode(model), roles, schema, seed)
    # Pretrained only for weights that are not sent, so a site otherwise needs no network. The
    # run's own seed draws whatever a tensor file cannot hold as the orchestrator drew it.
    named, backbone = Model(model["name"], False, **model["options"]), None
    with seeded(seed):
        if hashes := description["backbone"]:
            backbone = FrozenBackbone(Model(named.name, True, **named.options), hashes)
            module = backbone.build(schema, objective)
        else:
            with weightless() if sharded else nullcontext():
                module = build_model(named, schema, objective)
    match_roles(module, named.name, roles)
    return Job(module, roles, schema, seed, named, backbone)


def read_named_objective(named: Json) -> Objective:
    objective: Objective = _build("objectives", named, _decoder({"format": FORMAT}, lambda _: []))
    return objective


def match_roles(module: nn.Module, model_name: str, roles: TensorRoles) -> None:
    tensors, trained = live_tensors(module), {**roles.shared, **roles.kept}
    differing = tensors.keys() ^ {*trained, *roles.frozen, *roles.aliases} or {
        name for name, spec in trained.items() if tuple(tensors[name].shape) != spec.shape
    }
    if differing:
        raise FedspanError(
            f"the {model_name} that it builds differs from the orchestrator's, first in "
            f"{min(differing)}. Install the same version of the model's library on both sides"
        )
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(roles.aliases.get(name, name) in trained)


def _by_name(package: str, part: object) -> Json | None:
    """A built-in part's name and options, if building it from them gives the same again."""
    kind, options = type(part), vars(part)
    reference = f"{kind.__module__}:{kind.__name__}".removeprefix(f"endpoint_functions.{package}.")
    name = next((name for name, known in _BUILT_IN[package].items() if known == reference), None)
    code: list[Any] = []
    encoded = {key: _encode(value, code) for key, value in options.items()}
    if name is None or code:
        return None
    try:
        same = vars(kind(**options)) == options
    except TypeError:  # the user has set an attribute of their own
        return None
    return {"name": name, "options": encoded} if same else None


def _build(package: str, value: Json, decode: Callable[[Any], Any]) -> Any:
    if "name" not in value:
        return decode(value)
    if value["name"] not in _BUILT_IN[package]:
        raise FedspanError(f"none of fedspan's {package} is named {value['name']!r}")
    kind = import_by_name(f"endpoint_functions.{package}", _BUILT_IN[package][value["name"]])
    return kind(**{key: decode(option) for key, option in value["options"].items()})


def _encode(value: Any, code: list[Any]) -> Any:
    def as_code(item: Any) -> Any:
        if isinstance(item, Unset):  # a default, which travels as its plain value
            return item
        code.append(item)
        return {"code": len(code) - 1}

    return to_json(value, as_code)


def _decoder(description: Json, load_code: LoadCode) -> Callable[[Any], Any]:
    if description["format"] != FORMAT:
        raise FedspanError("its job was written by another version of fedspan. Resume the run")
    code = load_code(description["code"]) if description.get("code") else []
    return lambda value: from_json(value, lambda item: code[item["code"]])
