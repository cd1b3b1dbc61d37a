"""A locked site's setup and job, built from its approved study and never from a request.

A request says what its sender believes the study to be, and whatever differs is refused. Only the
free settings are taken from it. Nothing is unpickled: code comes from the study's own files.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from endpoint_functions.code import user_modules
from endpoint_functions.common.errors import FedspanError, RefusalError
from endpoint_functions.common.keys import KeyPair
from endpoint_functions.common.seeding import seeded
from endpoint_functions.common.values import from_json
from endpoint_functions.common.weights import unwrap
from endpoint_functions.data import Data
from endpoint_functions.data.description import recipe_of, with_rules, with_seeds
from endpoint_functions.data.loading import groups_of, opened, rows_in
from endpoint_functions.data.tables.encoders import category_key, has_near_twins
from endpoint_functions.data.targets.encoders import ClassEncoder
from endpoint_functions.job import description
from endpoint_functions.job.parts import Job, SiteSetup
from endpoint_functions.models.copies import own_copy, with_shapes
from endpoint_functions.objectives import Objective, as_objective
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.study.differences import differences, refusal_of
from endpoint_functions.study.profile import Profile
from endpoint_functions.study.terms import FREE_TRAINING, Study, StudySite, sha256_of
from endpoint_functions.study.values import references
from endpoint_functions.train.limits import Limits
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Json

LARGEST_NUMBER, _LEAST_DEVIATION = 1e20, 1e-17
"""In a private study's table and its scaling. Within these, no scaled number overflows."""
DATA_CHANGED = (
    "its data has changed since it approved the study. Ask its operator to look at the data again, "
    "with `fedspan study approve`"
)
_ARCHITECTURE = ("family", "config", "pretrained_tokens", "loss")
_FREE = {"first_client": int, "device": str | None, "privacy_plan": dict | None}
_DEFAULT_TRAINING: Json = {
    name: {"dict": []} if value == {} else value for name, value in vars(Training()).items()
}


def architecture_of(schema: Json) -> Json:
    """The keys of a schema that decide what is built or run, and not only how data is scaled."""
    found = {key: schema[key] for key in _ARCHITECTURE if key in schema}
    tokenizer = schema.get("tokenizer", {})
    if tokenizer.get("kind") != "site" and tokenizer.keys() & {"definition", "template"}:
        found["tokenizer"] = sha256_of(tokenizer)
    return found


def is_free(name: str, value: Any) -> bool:
    return name in FREE_TRAINING and isinstance(value, int | float | None)


def fixed_training(training: Json) -> Json:
    """What a study holds of a `Training`, once that is written as a study's values."""
    return {
        name: value
        for name, value in training.items()
        if not is_free(name, value) and value != _DEFAULT_TRAINING.get(name)
    }


def terms_at(study: Study, site: StudySite) -> Json:
    """What a request to this site must agree with. A test site has no update to protect."""
    trains = site.role == "train"
    training = {**_DEFAULT_TRAINING, **study.training, **site.training}
    return {
        "role": site.role,
        "objective": study.objective,
        "algorithm": study.algorithm,
        "learner": study.learner,
        "secure_sum": study.secure_sum and trains,
        "privacy": study.privacy if trains else None,
        **{f"training.{name}": v for name, v in training.items() if not is_free(name, v)},
    }


def built(value: Any) -> Any:
    """The object that a study's value stands for. Its modules must be importable."""
    return from_json(value, _built_code)


def _built_code(value: Json) -> Any:
    if "loss" in value:
        return as_objective(built(value["loss"]))
    module, _, name = value["code"].partition(":")
    found: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    given = value.get("call") or value.get("partial") or {}
    options = {name: built(option) for name, option in given.items()}
    if "call" in value:
        return found(**options)
    return partial(found, **options) if options else found


def data_of(source: Any, options: Mapping[str, Any]) -> Data:
    rest = {name: value for name, value in options.items() if not name.startswith("fold")}
    data = Data(source, **rest)
    if "fold" not in options:
        return data
    return data.fold(options["fold"], of=options.get("folds", 5), seed=options.get("fold_seed", 0))


def module_of(model: Any, seed: int) -> nn.Module:
    with seeded(seed):
        return unwrap(own_copy(model) if isinstance(model, nn.Module) else model())


def patients_in(data: Data, objective: Objective, part: str) -> NDArray[np.int64]:
    """A number for the patient of each sample of a part, in the order in which they are loaded."""
    chosen, group = rows_in(data, objective, part), recipe_of(data).group
    if not group:
        return np.arange(sum(len(rows) for _, rows in chosen))
    names = [
        np.array(raw.column(group).names)[raw.column(group).codes[rows]] for raw, rows in chosen
    ]
    return np.unique(np.concatenate(names), return_inverse=True)[1]


def _blanked(texts: list[str], shown: list[str], spelled: Callable[[str], str]) -> list[str]:
    known = set(map(spelled, shown))
    return [t if spelled(t) in known else f"\0unlisted {n}" for n, t in enumerate(texts)]


def _probes(schema: Json, profile: Profile) -> list[str]:
    """Where the encoding would fail for some data and not for other, and so tell them apart."""
    found = []
    classes = schema.get("classes", [])
    if not all(map(ClassEncoder(classes).knows, profile.classes)):
        found.append("the model lacks one of the site's classes")
    if has_near_twins(classes) and not has_near_twins(profile.classes):
        found.append("two of the model's classes differ only in their spelling")
    if profile.columns:
        centres = [*schema["mean"], *schema["fill"]]
        if not all(abs(centre) <= LARGEST_NUMBER for centre in centres) or not all(
            deviation >= _LEAST_DEVIATION for deviation in schema["std"]
        ):
            found.append("the scaling of a column is out of range")
        if schema["shape"] != [
            len(schema["columns"]) + sum(map(len, schema["categories"].values()))
        ]:
            found.append("the size of an input does not fit its columns")
    return found


@dataclass(frozen=True)
class ApprovedStudy:
    """A study as one site runs it. A `Worker` asks it for what an open site reads from a task."""

    study: Study
    site: StudySite
    data: str | None
    paths: Mapping[str, str]
    folder: Path
    """For copies of its code, by which tracebacks show their lines."""
    rules: int | None = None
    fingerprint: str = ""
    profile: Profile | None = None
    """Of the data that was approved. Both are missing only while that is first read."""

    @property
    def reading(self) -> str:
        """A hash of all that decides which rows are read, and which are held out."""
        code = self.study.files if self.study.reads_with_code(self.site) else None
        return sha256_of([self.site.data, self.site.role, self.study.objective, code, self.rules])

    def data_and_objective(self) -> tuple[Data, Objective]:
        """It runs the study's code only if they need it."""
        if self.study.reads_with_code(self.site):
            self._install_code()
        stated = self.study.objective
        read = description.read_named_objective if "name" in stated else built
        return self._data(), read(stated)

    def check_data(self, setup: SiteSetup) -> None:
        """Data that can no longer be read has changed too, and why must not show."""
        try:
            found = opened(setup.clients[0], setup.objective).fingerprint
        except FedspanError as error:
            raise RefusalError(DATA_CHANGED) from error
        if self.fingerprint not in (found, found.partition("/")[0]):
            raise RefusalError(DATA_CHANGED)

    def read_site(self, asked: Json) -> SiteSetup:
        free, approved = asked["free"], terms_at(self.study, self.site)
        if (self.study.analyses or self.study.calls) and "algorithm" not in asked["terms"]:
            approved["secure_sum"] |= asked["terms"].get("secure_sum") is True  # it only hides more
        self._refuse(differences(approved, approved | asked["terms"]))
        training = {
            name.removeprefix("training."): value
            for name, value in approved.items()
            if name.startswith("training.")
        }
        # Only a run states its algorithm. Outside one, a rate that the study fixes is left to it.
        in_a_run = "algorithm" in asked["terms"]
        for name, value in asked["training"].items():
            if not is_free(name, value) or (in_a_run and name in training):
                self._refuse([f"training.{name} is not free"])
        if not all(isinstance(free.get(name), kind) for name, kind in _FREE.items()):
            raise RefusalError("its setup is malformed. Use the same fedspan on both sides")
        self._install_code()
        parts: list[Any] = []

        def part(value: Any) -> Json:
            if isinstance(value, dict) and "name" in value:
                return value
            parts.append(built(value))
            return {"code": len(parts) - 1}

        whole = {
            **{name: free.get(name) for name in _FREE},
            **{name: approved[name] for name in ("secure_sum", "privacy")},
            **{name: part(approved[name]) for name in ("objective", "learner")},
            "format": description.FORMAT,
            "code": self.study.code,
            "data": {"recipes": [], "splits": [], "clients": []},
            "training": asked["training"] | {name: part(v) for name, v in training.items()},
            "trains": self.site.role == "train",
            "pools_clients": False,
        }
        setup = description.read_site(whole, lambda _: parts)
        clients, privacy = [self._data()], setup.privacy
        if self.study.is_private:  # at a test site too, whose evaluations are noised
            unit = "group" if recipe_of(clients[0]).group else "sample"
            privacy = replace(Privacy.from_json(self.study.privacy or {}), unit=unit)
        return replace(setup, clients=clients, privacy=privacy)

    def limits(self, setup: SiteSetup, key: KeyPair) -> Limits:
        (own,) = setup.clients
        groups = groups_of(own, setup.objective)[1] if recipe_of(own).group else None
        assert self.profile is not None
        secret = key.agree(key.public, b"shuffle")
        return Limits(self.study.min_samples, groups, secret, self.profile.sizes["train"])

    def read_job(self, asked: Json, objective: Objective) -> Job:
        study = self.study
        approved = {"model": study.model, "the model's architecture": study.architecture}
        stated = dict(
            zip(approved, (asked["model"], architecture_of(asked["schema"])), strict=True)
        )
        self._refuse(differences(approved, stated))
        if asked["backbone"] and not study.pretrained:
            self._refuse(["the model loads pretrained weights at the site"])
        at_site = asked["schema"].get("tokenizer", {}).get("kind") == "site"
        if at_site and "tokenizer" not in self.paths:
            self._refuse(["it names a tokenizer that the site has not given"])
        asked = asked | {"schema": self._own_schema(asked["schema"])}
        if "name" in study.model:
            return description.read_job(
                asked | {"model": study.model, "code": None}, lambda _: [], objective
            )
        self._install_code()
        module = with_shapes(module_of(built(study.model), asked["seed"]), asked["schema"])
        whole = asked | {"model": {"code": 0}, "code": study.code}
        job = description.read_job(whole, lambda _: [module], objective)
        description.match_roles(module, type(module).__name__, job.roles)
        return job

    def call(self, function: Json, values: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
        """The function and its arguments, which may not name code."""
        if function not in self.study.calls:
            self._refuse(differences({"calls": self.study.calls}, {"calls": [function]}))
        if any(references(values)):
            self._refuse(["an argument of the call is code"])
        self._install_code()
        return built(function), built(values)

    def _own_schema(self, schema: Json) -> Json:
        """A text that was not shown keeps its place, and no sample marks it."""
        profile = self.profile
        assert profile is not None
        if self.study.is_private:
            self._refuse(_probes(schema, profile))
        own = dict(schema)
        if "categories" in schema:
            own["categories"] = {
                column: _blanked(texts, profile.categories.get(column, []), category_key)
                for column, texts in schema["categories"].items()
            }
        if "words" in schema.get("tokenizer", ()):
            words = _blanked(schema["tokenizer"]["words"], profile.words, str)
            own["tokenizer"] = schema["tokenizer"] | {"words": words}
        return own

    def _data(self) -> Data:
        options = {name: built(value) for name, value in self.site.data.items()} | dict(self.paths)
        data = data_of(options.pop("source", self.data), options)
        # Not by its client's number: with that, a request could choose which rows are held out.
        clients = with_seeds([(0, [data])])[0]
        return (with_rules(clients, self.rules) if self.rules else clients)[0]

    def _install_code(self) -> None:
        sources = {
            module: user_modules.ModuleSource(
                str(self.folder / path), self.study.files[path].encode(), "__init__" in path
            )
            for module, path in self.study.modules.items()
        }
        if sources:
            user_modules.install(sources, self.folder)

    def _refuse(self, found: list[str]) -> None:
        if found:
            raise refusal_of(found, self.study.code)
