"""An export's `predict.py`: a few of the project's functions, with all that they use of it."""

import ast
import importlib
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from orchestrator.results.export.inputs import Inputs
from orchestrator.results.export.network import Network
from orchestrator.results.standalone.files import preprocessing
from orchestrator.results.standalone.networks import load_traced
from orchestrator.results.standalone.outputs import main_output

_PACKAGES = ("orchestrator", "endpoint_functions")
_OPENING = '"""Calls the model in this folder. README.md says how."""'
_OUTPUTS = '''\
def outputs(samples):
    """The network's own output for a list of samples."""
    inputs = {encode}(samples)
    with torch.no_grad():
        if isinstance(inputs, dict):
            return {load}()({tokens})
        return {load}()(*inputs) if isinstance(inputs, tuple) else {load}()(inputs)'''
_SCORES = '''\
def scores(samples):
    """A score for each sample, position and token."""
    return main_output(outputs(samples))'''
_GENERATE = '''\
def generate(samples, max_new_tokens=20):
    """The token numbers of an answer to each sample."""
    return {load}().generate(**{encode}(samples), max_new_tokens=max_new_tokens)'''
_PREDICT = '''\
def predict(samples, batch_size={batch_size}):
    """A dict for each sample, with its "prediction"."""
    if hasattr(samples, "columns"):  # a DataFrame
        samples = samples.to_dict("records")
    samples, predictions = list(samples), []
    for start in range(0, len(samples), batch_size):
        predictions += {read}(outputs(samples[start : start + batch_size]), preprocessing())
    return predictions'''

Function = Callable[..., Any]


def script(inputs: Inputs, network: Network, read: Function | None) -> str:
    encode, load = inputs.encode, network.load
    excerpt = _excerpt_of([preprocessing, encode, load, read or main_output])
    tokens = 'inputs["input_ids"], inputs["attention_mask"]'
    if load is not load_traced:
        tokens = "**inputs"
    ending = [
        _OUTPUTS.format(encode=encode.__name__, load=load.__name__, tokens=tokens),
        _SCORES
        if read is None
        else _PREDICT.format(read=read.__name__, batch_size=inputs.batch_size),
    ]
    if network.only_generates:
        ending = [_GENERATE.format(encode=encode.__name__, load=load.__name__)]
    imports = sorted({"import torch", *excerpt.imports}, key=lambda line: (line[0] == "f", line))
    opening = "\n".join([_OPENING, "", *imports])
    return "\n\n\n".join([opening, *excerpt.definitions.values(), *ending]) + "\n"


def _excerpt_of(functions: list[Function]) -> "_Excerpt":
    """A method that is taken in may call for others, so this goes on until none does."""
    methods: set[str] = set()
    while True:
        excerpt = _Excerpt(methods)
        for function in functions:
            excerpt.add(function.__module__, function.__name__)
        if excerpt.attributes <= methods:
            return excerpt
        methods = methods | excerpt.attributes


class _Excerpt:
    """Top-level definitions from the project's modules, each after those that it uses.

    A class of `data` has only these `methods` and its special ones, and leaves its survey behind.
    """

    def __init__(self, methods: set[str]) -> None:
        self.imports: set[str] = set()
        self.definitions: dict[tuple[str, int], str] = {}
        self.attributes: set[str] = set()  # that the definitions look up
        self._methods = methods
        self._homes: dict[str, str] = {}

    def add(self, module: str, name: str) -> None:
        lines, statements = _parsed(module)
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, name)
            elif name in _defined_by(statement):
                self._add_definition(module, name, statement, lines)

    def _add_import(self, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            if isinstance(statement, ast.Import):
                self.imports.add(f"import {ast.unparse(alias)}")
            elif (statement.module or "").startswith(_PACKAGES):
                self.add(str(statement.module), alias.name)
            else:
                self.imports.add(f"from {statement.module} import {ast.unparse(alias)}")

    def _add_definition(
        self, module: str, name: str, statement: ast.stmt, lines: list[str]
    ) -> None:
        if name in self._homes:
            assert self._homes[name] == module, f"{name} means two things in one script"
            return
        self._homes[name] = module
        parts: list[ast.AST] = [statement]
        kept = dict.fromkeys(_span(statement))
        if isinstance(statement, ast.ClassDef) and module.startswith("endpoint_functions.data."):
            parts = [*statement.bases, *statement.decorator_list]
            for member in statement.body:
                called = getattr(member, "name", "__")
                if called in self._methods or called.startswith("__"):
                    parts.append(member)
                else:  # with the empty line above it
                    kept = {n: None for n in kept if not {n, n + 1} & {*_span(member)}}
        for part in parts:
            nodes = list(ast.walk(part))
            self.attributes.update(n.attr for n in nodes if isinstance(n, ast.Attribute))
            arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
            for used in sorted(_names(part, ast.Load) - _names(part, ast.Store) - arguments):
                self.add(module, used)
        self.definitions[module, statement.lineno] = "\n".join(lines[n] for n in kept)


@cache
def _parsed(module: str) -> tuple[list[str], list[ast.stmt]]:
    source = inspect.getsource(importlib.import_module(module))
    return source.splitlines(), ast.parse(source).body


def _span(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first - 1, statement.end_lineno or first)


@cache
def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return (
        _names(statement, ast.Store) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()
    )


@cache
def _names(part: ast.AST, context: type[ast.expr_context]) -> set[str]:
    names = (node for node in ast.walk(part) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, context)}
