"""`Federation.sweep`: a run for each combination of settings and each seed, and their table."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from endpoint_functions.common.checks import check_count
from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.common.hashing import digest
from endpoint_functions.common.names import stable_repr
from endpoint_functions.common.text import printable
from endpoint_functions.train.settings import Training
from endpoint_functions.wire.messages import Json
from orchestrator.algorithms import Algorithm
from orchestrator.results.run import Run
from orchestrator.schedules.base import Schedule
from orchestrator.shipping import fingerprint
from orchestrator.support.brief_errors import brief_errors
from orchestrator.support.formatting import is_number, title
from orchestrator.views.live import shown_on
from orchestrator.views.repeats import mean_and_deviation, with_deviation
from orchestrator.views.screens.sweep import SweepView
from orchestrator.views.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ITS_OWN = {"seed": "Give seeds=", "out": "Give out=", "resume": "A sweep always resumes"}
_OF_TRAINING = [one.name for one in fields(Training)]
_SHOWN = ("validation_loss", "test_loss", "test_accuracy", "test_auroc", "test_c_index", "test_f1")


class Sweep(Table):
    """A row for each combination: its settings, and each metric's mean over the seeds.

    A metric's sample deviation is under its name with `_std`. Metrics are those of each run's kept
    round. `personal` says that they are of the clients' own models. A combination whose training
    failed has its `error`, and no metrics. `runs` has each combination's runs by its name.
    """

    def __init__(self, rows: Iterable[Json], runs: dict[str, list[Run]], varied: list[str]) -> None:
        super().__init__(rows)
        self.runs, self._varied = runs, varied
        if any(len(own) > 1 for own in runs.values()):
            self._notes.append("Means ± standard deviations over the seeds.")
        if any(row["personal"] for row in self):
            self._notes.append("Personal models are each measured on their own client's data.")
        failed = [row for row in self if row["error"]]
        self._notes += [f"{row['name']} failed: {printable(row['error'], 160)}" for row in failed]

    @property
    @brief_errors
    def best(self) -> Json:
        """The row with the lowest validation loss. Test data has no say."""
        measured = [row for row in self if row.get("validation_loss") is not None]
        if not measured:
            raise FedspanError(
                "settings are chosen on validation data alone, and these runs measured none. "
                "Give Data(..., validation=0.1)"
            )
        return min(measured, key=lambda row: row["validation_loss"])

    @brief_errors
    def plot(self, *, metric: str | None = None, x: str = "round") -> "Figure":
        """Draw each combination's mean curve, as `Run.compare` does."""
        return Run.compare(self.runs, metric=metric, x=x)

    def _cells(self) -> Sequence[Sequence[object]]:
        head, *lines = super()._cells()
        return [head, *([c if c is None or is_number(c) else _label(c) for c in r] for r in lines)]

    def _grid(self) -> Sequence[Sequence[str]]:
        measured = [key for key in dict.fromkeys(k for row in self for k in row) if "_std" in key]
        metrics = [key for key in _SHOWN if f"{key}_std" in measured]
        if len([key for key in metrics if key.startswith("test_")]) < 2:
            metrics = [key.removesuffix("_std") for key in measured if "train_" not in key] or [
                key.removesuffix("_std") for key in measured
            ]
        kind = "kind" if "model" in self._varied else "model"
        lines = [[*self._varied, kind, *map(title, metrics)]]
        for row in self:
            model = "failed" if row["error"] else "personal" if row["personal"] else "global"
            settings = [_label(row[name]) for name in self._varied]
            figures = [with_deviation(key, row.get(key), row.get(f"{key}_std")) for key in metrics]
            lines.append([*settings, model, *figures])
        return lines


def sweep(
    train: Callable[..., Run],
    check: Callable[..., object],
    over: Mapping[str, Iterable[Any]],
    seeds: int | Iterable[int],
    folder: Path,
    options: Json,
) -> Sweep:
    """`check` takes the arguments of `train`, and refuses what cannot work before any run."""
    grid = _grid_of(over, options, list(inspect.signature(train).parameters))
    seeds = list(seeds) if isinstance(seeds, Iterable) else range(check_count("seeds", seeds))
    if not seeds or len(set(seeds)) < len(seeds):
        raise FedspanError("seeds is how many there are, or a list of different ones")
    plans = {}
    for values in itertools.product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        name = ", ".join(
            _label(value) if isinstance(value, Algorithm) else f"{key}={_label(value)}"
            for key, value in chosen.items()
        )
        if name in plans:
            raise FedspanError(
                f"two combinations are both {name!r}. Leave one out, or if they differ, give each "
                "as a function or class with a name of its own"
            )
        own = {key: value for key, value in chosen.items() if key in _OF_TRAINING}
        arguments = options | {key: value for key, value in chosen.items() if key not in own}
        arguments["training"] = replace(arguments.get("training", Training()), **own)
        for seed in seeds:
            check(**arguments, seed=seed)
        plans[name] = chosen, arguments
    rows, runs, errors = [], {}, []
    with SweepView(len(plans) * len(seeds), folder) as view, shown_on(view.screen):
        for name, (chosen, arguments) in plans.items():
            # By its own settings, so that a longer grid finds the runs of a shorter one.
            words = re.sub(r"[^\w.=]+", "-", name, flags=re.ASCII).strip("-.")[:80]
            place = folder / f"{words}-{digest(sorted(map(fingerprint, chosen.items())))[:8]}"
            own_runs, row = [], {"name": name, **chosen, "personal": False, "error": None}
            for seed in seeds:
                view.begin(f"{name}, seed {seed}")
                try:
                    out = place / f"seed-{seed}"
                    own_runs.append(train(**arguments, seed=seed, out=out, resume=True))
                except FedspanError as error:  # as at a rate that diverges
                    errors.append(error)
                    row["error"] = " ".join(str(error).split())
                    view.fail(row["error"])
            if not row["error"]:  # a mean over the seeds that happened to work would flatter it
                runs[name] = own_runs
                row |= _measured(own_runs)
            rows.append(row)
    if not runs:
        raise errors[0]
    return Sweep(rows, runs, list(grid))


def _grid_of(over: object, options: Json, arguments: Sequence[str]) -> dict[str, list[Any]]:
    if not isinstance(over, Mapping) or not over:
        raise FedspanError("over maps settings to lists of values, as in over={'lr': [0.01, 0.1]}")
    known, grid = [*arguments, *_OF_TRAINING], dict[str, list[Any]]()
    for name in [*over, *options]:
        if name in _ITS_OWN:
            raise FedspanError(f"a sweep sets {name} for each run. {_ITS_OWN[name]}")
        if name not in (known if name in over else arguments):
            fix = "Put it into training=" if name in known else suggestion(str(name), known)
            raise FedspanError(f"a sweep has no setting {name!r}. {fix}")
    for name, values in over.items():
        if name in options:
            raise FedspanError(f"{name} is both in over and an argument. Leave one of the two out")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping | set)
        values = values.tolist() if isinstance(values, np.ndarray) else values
        if not (is_list and grid.setdefault(name, list(values))):
            raise FedspanError(f"over[{name!r}] must be a list of the values to try")
    for name in ("model", "rounds"):
        if name not in {*over, *options}:
            raise FedspanError(f"a sweep needs {name}=, as train does, or a list of them in over")
    return grid


def _measured(runs: Sequence[Run]) -> Json:
    """Only what every run measured in its kept round, so that a mean never changes its members."""
    kept = [run._results for run in runs]
    records = [own.history[own.kept_round - 1] for own in kept]
    row: Json = {"personal": bool(kept[0].info.get("personal")), "runs": len(runs)}
    for key in records[0]:
        values = [record.get(key) for record in records]
        is_metric = key.startswith(("train_", "validation_", "test_")) and "_samples" not in key
        if is_metric and all(map(is_number, values)):
            row[key], row[f"{key}_std"] = mean_and_deviation(values)  # type: ignore[arg-type]
    return row


def _label(value: Any) -> str:
    """An algorithm, a schedule or a `Training` goes by what differs from its defaults."""
    if isinstance(value, nn.Module):
        return f"{type(value).__name__} of {sum(own.numel() for own in value.parameters())} weights"
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, Algorithm | Schedule | Training):
        return value if isinstance(value, str) else getattr(value, "__name__", stable_repr(value))
    defaults = inspect.signature(type(value)).parameters
    settings = [
        f"{name}={_label(getattr(value, name))}"
        for name, parameter in defaults.items()
        if hasattr(value, name)
        and fingerprint(getattr(value, name)) != fingerprint(parameter.default)
    ]
    return type(value).__name__ + (f"({', '.join(settings)})" if settings else "")
