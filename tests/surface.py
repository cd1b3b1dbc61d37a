"""The public surface, one promise a line. After adding to it:

python -m tests.surface > tests/surface.txt
"""

import ast
import dis
import functools
import inspect
import tempfile
from pathlib import Path

import typer

import orchestrator
from endpoint_functions import data
from endpoint_functions.common.weights import Applied
from endpoint_functions.train.fit import Fit
from orchestrator import algorithms, schedules
from orchestrator.check import Check
from orchestrator.cli import app
from orchestrator.experiment.schema import DataTable, Experiment, SiteTable
from orchestrator.handle import Handle
from orchestrator.sweep import Sweep
from tests.helpers import site, train

# These are handed to users, who never build one.
RECEIVED = {"Applied", "Check", "Client", "Fit", "Handle", "Round", "Run", "Setup", "Sweep"}


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = each.default
        shown = repr(default) if isinstance(default, int | float | str | None) else "..."
        line = each.name if default is each.empty else f"{each.name}={shown}"
        yield f"{name}({line})" + f" at {place}" * (each.kind is each.POSITIONAL_OR_KEYWORD)


def members(name, kind):
    if name not in RECEIVED and not issubclass(kind, Exception):
        yield from parameters(name, kind)
    yield name
    init = inspect.unwrap(kind.__init__)
    setting = dis.get_instructions(init) if inspect.isfunction(init) else ()
    fields = {each.argval for each in setting if each.opname == "STORE_ATTR"}
    fields |= {*getattr(kind, "__dataclass_fields__", ())}
    # How a schedule or a built-in algorithm talks to the loop is not a user's concern.
    internal = "schedules" in kind.__module__ or kind in algorithms.ALGORITHMS.values()
    for member in (each for each in {*fields, *(() if internal else vars(kind))} if each[0] != "_"):
        value = getattr(kind, member, None)
        full = f"{name}.{member}"
        yield from parameters(full, value) if callable(value) and member not in fields else [full]


def flags(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for child, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {child}", inner)


def data_options():
    """What the readers ask of a `Data`, by `request.option`, `request.names` or `bounded`."""
    for file in Path(data.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case (
                    ast.Call(
                        func=ast.Attribute(attr="option" | "names"), args=[ast.Constant(name), *_]
                    )
                    | ast.Call(func=ast.Name("bounded"), args=[_, ast.Constant(name), *_])
                    | ast.keyword(arg="option", value=ast.Constant(name))
                ):
                    yield f"Data option {name}"
                case ast.Assign(targets=[ast.Name("_OPTIONS")], value=table):  # torchvision's sets
                    for dataset, options in ast.literal_eval(table).items():
                        for option in options:
                            yield f"Data option {option.partition(':')[0]} of {dataset}"


class LastClientFails(orchestrator.Learner):
    def train(self, client):
        if client.index == 2:
            raise ValueError("so that the run has an event")
        return super().train(client)


def record_keys():
    """The keys of a real run's tables."""
    algorithm = algorithms.FedAvg()
    algorithm.learner = LastClientFails()
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            [site("a", orchestrator.Data("digits").split(3), workspace=Path(folder, "workspace"))],
            "logistic",
            algorithm=algorithm,
            schedule=schedules.Sync(quorum=2),
            training=orchestrator.Training(steps=1, evaluate_local=True),
            out=Path(folder, "run"),
        )
    for table in ("history", "site_history", "events", "clients"):
        yield from (f"Run.{table}[{key!r}]" for row in getattr(run, table) for key in row)


@functools.cache
def surface():
    modules = orchestrator, algorithms, schedules
    named = {name: getattr(module, name) for module in modules for name in module.__all__}
    lines = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    named |= {each.__name__: each for each in (Applied, Check, Fit, Handle, Sweep)}
    for name, value in named.items():
        lines.update((members if inspect.isclass(value) else parameters)(name, value))
    for name, table in {
        "Experiment": Experiment,
        "SiteTable": SiteTable,
        "Source": DataTable,
    }.items():
        lines.update(f"[{name}] {key}" for key in table.model_fields)
    lines.add(f"Sync.asynchronous is {schedules.Sync().asynchronous}")
    lines.update(data_options(), record_keys())
    return lines | set(flags("fedspan", typer.main.get_command(app)))


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
