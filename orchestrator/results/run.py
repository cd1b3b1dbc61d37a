"""The result of a training. Its figures are read without torch, which only its models import."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.wire.messages import Json
from orchestrator.storage.contents import Results, flattened, read_best
from orchestrator.storage.files import CHECKPOINT, read_clients, read_model_rounds
from orchestrator.storage.history import read_history
from orchestrator.storage.liveness import UNDER_WAY, read_current_info
from orchestrator.storage.logs import read_log
from orchestrator.support.brief_errors import brief_errors
from orchestrator.support.formatting import first_few
from orchestrator.support.limits import fit_process_limit
from orchestrator.support.privacy_text import privacy_rows
from orchestrator.support.progress import log
from orchestrator.views.kernel import viewed_in_this_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

    from endpoint_functions.objectives import Objective
    from endpoint_functions.wire.tensors import Tensors


class Run:
    """A run's folder, opened. `Federation.train` returns one, and `Run.load` opens one later.

    `folder` is where it lies. `history` has a plain dict for each round. `clients` has one for each
    client, with its site, its counts of samples and labels, and its latest metrics.
    """

    def __init__(self, folder: Path, model: Any, objective: "Objective | None" = None) -> None:
        self.folder, self._template, self._objective = folder, model, objective
        self._structure: str | None = None
        self._adapter: Tensors | None = None
        self._info, self._best = read_current_info(folder), read_best(folder)
        self.history: list[Json] = read_history(folder)
        self.clients: list[Json] = read_clients(folder)
        """A row for each client: its site, samples, label counts and latest metrics."""

    @classmethod
    @brief_errors
    def load(cls, folder: str | os.PathLike[str], model: Any = None) -> "Run":
        """Open a run's folder. Nothing is unpickled, so pass a model of your own, or its class."""
        run = cls(Path(folder).expanduser().absolute(), model)
        if model is not None:
            _ = run._model  # a model that does not fit is an error now, not at first use
        return run

    @property
    def status(self) -> str:
        """One of starting, running, finished, stopped, interrupted, failed and killed."""
        return str(self._info["status"])

    @property
    def kept_round(self) -> int:
        """The round whose model `model` is: the last, or with `patience` the best."""
        return self._results.kept_round

    @property
    def schema(self) -> Json:
        """What the sites agreed on: class names, input shape and preprocessing."""
        return dict(self._info.get("schema", {}))

    @property
    def site_history(self) -> list[Json]:
        """A flat row for each round and site."""
        return flattened(self.history, "sites")

    @property
    def events(self) -> list[Json]:
        """A row for each retry, absence, failure, notice and change."""
        return self._results.events

    @property
    def privacy(self) -> list[Json]:
        """What each client has spent. It is empty for a run without `privacy`.

        A row has the `site`, `client`, `unit`, `epsilon` and `delta`, and what is `not_covered`.
        """
        return privacy_rows(self._info)

    @brief_errors
    def logs(self, site: str) -> str:
        """What your code printed, logged and warned at a site."""
        return read_log(self.folder, site)

    @cached_property
    @brief_errors
    def model(self) -> "nn.Module":
        """The trained model, on the CPU and in evaluation mode. With `patience`, the best one."""
        if not self._info.get("whole", True):
            log.warning("what the clients keep is untrained in run.model. Use run.models")
        return self._model

    @cached_property
    def _model(self) -> "nn.Module":
        fit_process_limit()
        from orchestrator.results.trained_model import trained_model
        from orchestrator.shipping import fingerprint

        weights = self._read_weights() if self._adapter is None else self._adapter
        model = trained_model(self._template, self._info, weights, self._objective)
        if self._info["model"]:
            self._structure = fingerprint(model)
        self._template = self._adapter = None
        return model

    def _read_weights(self) -> "Tensors":
        from orchestrator.storage.weights import read_weights

        return read_weights(self.folder, ended=self.status not in (*UNDER_WAY, "killed"))

    @property
    def models(self) -> Mapping[str, "nn.Module"]:
        """Each client's own model by name, for personalised algorithms. Built when asked for."""
        return _Models(self)

    @brief_errors
    def predict(self, source: Any, *, client: str | None = None) -> list[Json]:
        """A dict for each sample of a file, a folder, a `Data` or a list, in the source's order.

        Each has its `sample` and `prediction`, and for classes their `probabilities` by name. The
        source needs no labels. `client` chooses one of `models`.
        """
        return list(iter_predictions(self, source, client))

    @brief_errors
    def export(self, folder: str | os.PathLike[str], *, client: str | None = None) -> Path:
        """Write the model, its preprocessing and a card, for someone without fedspan."""
        model = self._model_of(client)
        from orchestrator.results.export import export

        path = Path(folder).expanduser().resolve()
        export(model, self._results, client, path)
        return path

    def _model_of(self, client: str | None) -> "nn.Module":
        if client is None and self._info.get("whole", True):
            return self._model
        models = self.models
        if client is not None and client in models:
            return models[client]
        if not models:
            raise FedspanError("this run's clients have no models of their own. Leave out client")
        cause = f"no client is named {client!r}" if client else "each client has its own model"
        raise FedspanError(
            f"{cause}. Choose one with client= (or --client): {first_few(map(repr, models), 10)}"
        )

    @brief_errors
    def plot(
        self, kind: str = "curves", *, metric: str | None = None, x: str | None = None
    ) -> "Figure":
        """Draw the "curves", "timeline", "labels", "clients" or "collaboration".

        For a classifier there are also "roc", "calibration" and "confusion".
        `metric` is a key of the history, or of `clients`. `x` is "round", "time" or "bytes".
        """
        from orchestrator.views.plots import plot

        return plot(self._results, kind, metric=metric, x=x).shown_with_its_cell()

    @staticmethod
    @brief_errors
    def compare(
        runs: "Mapping[str, Run | Iterable[Run]] | Iterable[Run]",
        *,
        metric: str | None = None,
        x: str = "round",
    ) -> "Figure":
        """Draw several runs' curves together, under their keys or else their folders' names.

        A list under one key is repeats. The figure's `table` has their means and deviations,
        also by site.
        """
        from orchestrator.views.plots import compare

        given = runs.values() if isinstance(runs, Mapping) else runs
        entries = list(given) if isinstance(given, Iterable) else []
        groups = [list(entry) if isinstance(entry, Iterable) else [entry] for entry in entries]
        only_runs = all(isinstance(run, Run) for group in groups for run in group)
        if not (groups and all(groups) and only_runs):
            raise FedspanError(
                "compare takes a list of runs, or a dict of runs or lists of repeats by name"
            )
        names = list(map(str, runs)) if isinstance(runs, Mapping) else None
        repeats = [[run._results for run in group] for group in groups]
        return compare(repeats, names, metric, x).shown_with_its_cell()

    @property
    def _results(self) -> Results:
        return Results(self.folder, self._info, self.history, self.clients, self._best)

    def _repr_html_(self) -> str | None:
        """Below its own live view, which shows the same, a run is one line of text."""
        from orchestrator.views.pages import run_card

        return None if self.folder in viewed_in_this_cell() else run_card(self._results)

    def __repr__(self) -> str:
        kept = f", kept round {self.kept_round}" if self._best else ""
        return f"<Run {str(self.folder)!r}: {self.status}, {len(self.history)} rounds{kept}>"


def iter_predictions(run: Run, source: Any, client: str | None) -> Iterator[Json]:
    """`Run.predict`, a batch at a time."""
    model = run._model_of(client)
    from orchestrator.results.predicting import predictions

    return predictions(model, run._info, source)


def given_model(value: Any) -> Any:
    """`as_model`, which also takes a run. Its model travels by name if it was built by name."""
    from orchestrator.results.model_building import as_model
    from orchestrator.results.origin import origin_of
    from orchestrator.shipping import fingerprint

    if not isinstance(value, Run):
        return as_model(value)
    model, origin = value.model, origin_of(value.model)
    if origin is None or value._structure != fingerprint(model):
        return model
    marked = copy.copy(model)  # it shares the layers
    replace(origin, by_name=True).attach(marked)
    return marked


def finished_run(folder: Path, model: Any, objective: "Objective | None" = None) -> Run:
    """The run that `train` returns. Its model is built now, while the user's own is as it was.

    A base in four bits may not fit here unpacked, and so waits until the model is asked for.
    """
    from endpoint_functions.models import Model
    from endpoint_functions.models.four_bits import is_quantized

    run = Run(folder, model, objective)
    if not (folder / CHECKPOINT).exists():
        return run
    if run._info.get("base") and isinstance(model, Model) and is_quantized(model):
        run._template = None  # its folder names it, for any working directory
        run._adapter = {name: tensor.clone() for name, tensor in run._read_weights().items()}
    else:
        _ = run._model
    return run


class _Models(Mapping[str, "nn.Module"]):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._rounds = {int(client): each for client, each in read_model_rounds(run.folder).items()}
        self._clients = {run.clients[client]["client"]: client for client in sorted(self._rounds)}
        if run._info.get("personal") and not self._clients:
            raise FedspanError(
                f"the clients' models are still at their sites. {self._how_to_fetch}"
            )

    @property
    def _how_to_fetch(self) -> str:
        return f"To fetch them, resume the run with rounds={len(self._run.history)}"

    def __getitem__(self, name: str) -> "nn.Module":
        run, client = self._run, self._clients[name]
        if self._rounds[client] != len(run.history):
            stale = f"the model of {name!r} is from round {self._rounds[client]}"
            log.warning("%s, and newer ones are at the sites. %s", stale, self._how_to_fetch)
        shared = run._model
        from orchestrator.results.trained_model import personal_model

        return personal_model(shared, run.folder, client)

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)
