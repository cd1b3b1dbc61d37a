"""Writes the parts of the reference that follow from signatures, docstrings and the command's help.

A page asks for parts with `<!-- generated: NAME, NAME -->`, and the text goes between that line and
`<!-- end -->`. It is committed, so that the pages read without a build. To renew it:

python -m docs.generate
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

import orchestrator
from orchestrator import algorithms, schedules
from orchestrator.check import Check
from orchestrator.cli import app
from orchestrator.cli.options import Flags
from orchestrator.describe.description import Description
from orchestrator.describe.regression import Regression
from orchestrator.describe.survival import Survival
from orchestrator.handle import Handle
from orchestrator.sweep import Sweep

PAGES = sorted(Path(__file__).with_name("reference").glob("*.md"))
PART = re.compile(r"<!-- generated: ([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)
WIDTH = 100

PUBLIC = {
    name: getattr(module, name)
    for module in (orchestrator, algorithms, schedules)
    for name in module.__all__
} | {kind.__name__: kind for kind in (Check, Description, Regression, Survival, Handle, Sweep)}
# Users are handed these or write a subclass, and call no constructor of ours.
NOT_BUILT = {"Check", "Client", "Description", "Handle", "Round", "Run", "Setup", "Sweep", "Update"}
NOT_BUILT |= {"Algorithm", "FedspanError", "Learner", "Objective", "Regression", "Survival"}


def renewed(page: Path) -> str:
    def part(match: re.Match[str]) -> str:
        blocks = [block for name in match[1].split(", ") for block in blocks_of(name) if block]
        return "\n\n".join([f"<!-- generated: {match[1]} -->", *blocks, "<!-- end -->"])

    return PART.sub(part, page.read_text())


def blocks_of(name: str) -> Iterable[str]:
    if name == "shared arguments":
        rows = [(flag, text, ", ".join(names)) for (flag, text), names in sorted(SHARED.items())]
        return [table(["Argument", "Meaning", "Commands"], rows)]
    return command_blocks(name) if name in COMMANDS else python_blocks(name)


def python_blocks(name: str) -> Iterator[str]:
    value = PUBLIC[name]
    if not inspect.isclass(value):
        yield from callable_blocks(name, value)
        return
    if name in NOT_BUILT:
        yield prose(inspect.getdoc(value))
    else:
        yield from callable_blocks(name, value)
    if value.__module__.startswith(schedules.__name__):
        return  # their members are for the loop
    methods = {
        f"{name}.{member}": getattr(value, member)
        for member in vars(value)
        if not member.startswith("_") and is_method(value, member) and is_documented(value, member)
    }
    long = {title: method for title, method in methods.items() if needs_a_section(title, method)}
    short = [list_item(title, method) for title, method in methods.items() if title not in long]
    for title, method in long.items():
        yield f"### {title}"
        yield from callable_blocks(title, method)
    if long:
        yield f"### Other members of {name}"
    attributes = members_table(value)
    gap = "\n\n" if attributes.startswith("|") else "\n"
    yield gap.join(filter(None, [attributes, "\n".join(short)]))


def needs_a_section(name: str, method: Any) -> bool:
    return "\nArgs:\n" in inspect.getdoc(method) or not fits(call(name, inspect.signature(method)))


def fits(line: str) -> bool:
    return len(f"- `{line}`:") <= WIDTH


def list_item(name: str, method: Any) -> str:
    text = f"- `{call(name, inspect.signature(method))}`: {inspect.getdoc(method)}"
    return wrapped(text, indent="  ")


def is_method(kind: type, member: str) -> bool:
    value = getattr(kind, member)
    return inspect.isfunction(value) or inspect.ismethod(value)


def is_documented(kind: type, member: str) -> bool:
    return getattr(kind, member).__doc__ is not None


def callable_blocks(name: str, function: Any) -> Iterator[str]:
    """The call, the docstring, and a table of the docstring's `Args:`."""
    line = call(name, inspect.signature(function))
    text, _, arguments = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    if fits(line):
        yield prose(f"`{line}`: {text}")
    else:
        inside = textwrap.indent(wrapped(line[len(name) + 1 : -1], width=WIDTH - 4), "    ")
        yield f"```python\n{name}(\n{inside}\n)\n```"
        yield prose(text)
    meanings = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    yield table(["Argument", "Meaning"], [(f"`{key}`", meaning) for key, meaning in meanings])


def call(name: str, signature: inspect.Signature) -> str:
    arguments = []
    for parameter in signature.parameters.values():
        has_star = any(argument.startswith("*") for argument in arguments)
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            arguments.append("*")
        if parameter.name != "self":
            argument = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
            if parameter.default is not parameter.empty:
                argument += f"={literal(parameter.default)}"
            arguments.append(argument)
    return f"{name}({', '.join(arguments)})"


def literal(default: Any) -> str:
    if isinstance(default, str):
        return f'"{default}"'
    if type(default) in PUBLIC.values():
        return f"{type(default).__name__}()"
    return repr(default).replace("<factory>", "{}")


def members_table(kind: type) -> str:
    """A class's properties, and those of its attributes that have a docstring below them."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    rows = []
    for node, following in pairwise([*definition.body, None]):
        match node, following:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                rows.append((name, text))
            case ast.FunctionDef(name=name), _ if not is_method(kind, name):
                rows.append((name, ast.get_docstring(node)))
    public = [(f"`{name}`", text) for name, text in rows if not name.startswith("_")]
    return table(["Attribute", "Meaning"], public)


def commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for child, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {child}", inner)


COMMANDS = dict(commands("fedspan", typer.main.get_command(app)))


def own_parameters(name: str) -> list[Any]:
    """A command's arguments and flags, without those that it has from `fedspan run`."""
    shown = [parameter for parameter in COMMANDS[name].params if not parameter.hidden]
    borrowed = set(Flags.__dataclass_fields__)
    if name != "fedspan run" and borrowed <= {parameter.name for parameter in shown}:
        return [parameter for parameter in shown if parameter.name not in borrowed]
    return shown


def command_blocks(name: str) -> Iterator[str]:
    """The usage, the help, and a table of the arguments that are not among the shared ones."""
    command, own = COMMANDS[name], own_parameters(name)
    usage = [placed(each) for each in command.params if each.param_type_name == "argument"]
    if len(own) < sum(not each.hidden for each in command.params):
        usage.append("[RUN_FLAGS]")
    flags = [each for each in own if each.param_type_name != "argument"]
    named = [each.opts[0] if each.required else f"[{each.opts[0]}]" for each in flags]
    usage += named if len(named) < 8 else ["[FLAGS]"]
    yield prose(f"`{' '.join([name, *usage])}`: {inspect.cleandoc(command.help)}")
    rows = [row for row in map(flag_row, own) if row[1] and row not in SHARED]
    yield table(["Argument", "Meaning"], rows)


def placeholder(argument: Any) -> str:
    return (argument.metavar or argument.name.upper()).strip("[]")


def placed(argument: Any) -> str:
    text = placeholder(argument) if argument.nargs == 1 else f"{placeholder(argument)}..."
    return text if argument.required else f"[{text}]"


def flag_row(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return f"`{placeholder(parameter)}`", parameter.help
    flags = ", ".join(f"`{flag}`" for flag in (*parameter.opts, *parameter.secondary_opts))
    if parameter.default and not parameter.required:
        return flags, f"{parameter.help} Default: {parameter.default}."
    return flags, parameter.help


def shared_rows() -> dict[tuple[str, str], list[str]]:
    """The rows that several commands have, with their names. `fedspan run` keeps all its own."""
    holders: dict[tuple[str, str], list[str]] = {}
    for name in COMMANDS:
        if name != "fedspan run":
            for row in map(flag_row, own_parameters(name)):
                holders.setdefault(row, []).append(name.split()[-1])
    return {row: names for row, names in holders.items() if len(names) > 1}


SHARED = shared_rows()


def wrapped(text: str, width: int = WIDTH, indent: str = "") -> str:
    words = " ".join(text.split())
    return textwrap.fill(words, width, subsequent_indent=indent, break_on_hyphens=False)


def prose(text: str) -> str:
    """A docstring, with its summary line as the first sentence of what follows."""
    paragraphs = text.strip().replace("\n\n", " ", 1).split("\n\n")
    return "\n\n".join(map(wrapped, paragraphs))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    def line(cells: Iterable[str | None]) -> str:
        texts = (" ".join((cell or "").split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    rows = list(rows)
    if len(rows) <= 3:  # too few to need a heading
        return "\n".join(wrapped(f"- {': '.join(map(str, row))}", indent="  ") for row in rows)
    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(renewed(page))
