"""The manual's examples run, its names are real, its links lead somewhere, and it is current.

A block below `<!-- test -->` is run, and one below `<!-- file: NAME -->` is saved under that name.
"""

import ast
import inspect
import re
import shlex
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from docs import generate
from endpoint_functions.locked.gate import Gate
from orchestrator import Federation, Run, Site, Training, algorithms, federation
from orchestrator.endpoints import locked_folder
from orchestrator.experiment.schema import parse
from tests.cli.conftest import fedspan  # noqa: F401

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
BLOCK = re.compile(r"^(?:<!-- (test|file: \S+) -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.M)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    """The mark, language and text of each block that a person wrote."""
    return BLOCK.findall(generate.PART.sub("", page.read_text()))


def command_lines(text):
    lines = [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]
    return [words for words in lines if words]


class LockedSite:
    """The channel to a site that was locked in this account: its real gate, with no service."""

    def __init__(self, name, pool):
        self._gate, self._pool = Gate(locked_folder(name)), pool

    def call(self, envelope):
        return self._pool.submit(self._gate.answer, envelope)

    def close(self):
        pass


@pytest.fixture
def sites_in_process(monkeypatch):
    """Every site is a thread, in place of worker processes or an endpoint."""
    build, open_channel = Site.__init__, federation.open_channel

    def in_process(self, name, data, **options):
        if not options.get("identity"):  # only the pages' locked sites have one
            options |= {"endpoint": None, "executor": pool}
        build(self, name, data, **options)

    def channel_of(site, size):
        return LockedSite(site.name, pool) if site.public_key else open_channel(site, size)

    with ThreadPoolExecutor(1) as pool:
        in_process.__signature__ = inspect.signature(build)
        monkeypatch.setattr(Site, "__init__", in_process)
        monkeypatch.setattr(federation, "open_channel", channel_of)
        monkeypatch.setenv("FEDSPAN_STUDY_DATA", "")  # the gate sets it
        yield


@pytest.mark.slow
@for_each([page for page in PAGES if any(mark == "test" for mark, _, _ in blocks(page))])
def test_examples_run(page, request, fedspan, tmp_path, monkeypatch):  # noqa: F811
    if page.name != "README.md":
        request.getfixturevalue("sites_in_process")
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "__main__"}
    for mark, language, text in blocks(page):
        if mark.startswith("file: "):
            Path(mark.removeprefix("file: ")).write_text(text)
        elif mark and language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif mark:
            for program, *arguments in command_lines(text):
                if program == "export":
                    monkeypatch.setenv(*arguments[0].replace("$PWD", str(tmp_path)).split("="))
                else:
                    assert program == "fedspan"
                    fedspan(*(arguments[:-2] if ">" in arguments else arguments))
    runs = [Run.load(path.parent) for path in Path().rglob("run.json")]
    assert [run for run in runs if run.status not in ("finished", "stopped")] == []
    assert [event for run in runs for event in run.events if event["kind"] == "failure"] == []


def check_python(text):
    """Imports from fedspan work, and calls of its public names fit their signatures."""
    receivers = {"federation": Federation, "run": Run, "Run": Run}
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.ImportFrom(module) if module.startswith("orchestrator"):
                exec(ast.unparse(node), {})
                continue
            case ast.Call(ast.Name(name)) if name in generate.PUBLIC:
                signature = inspect.signature(generate.PUBLIC[name])
            case ast.Call(ast.Attribute(ast.Name(receiver), name)) if receiver in receivers:
                signature = inspect.signature(getattr(receivers[receiver], name))
            case _:
                continue
        signature.bind_partial(**{keyword.arg: None for keyword in node.keywords if keyword.arg})


def check_shell(text):
    for words in command_lines(text):
        if words[0] == "fedspan":
            [name] = [
                name for name in generate.COMMANDS if name.split() == words[: len(name.split())]
            ]
            options = generate.COMMANDS[name].params
            known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


def check_experiment(text):
    experiment = parse({"sites": []} | tomllib.loads(text))
    assert experiment.training.keys() <= vars(Training()).keys()


@for_each([page for page in PAGES if blocks(page)])
def test_examples_use_real_names(page):
    checks = {"python": check_python, "sh": check_shell, "toml": check_experiment}
    for _, language, text in blocks(page):
        if language not in ("text", "json", "jinja", "ini"):
            checks[language](text)


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@for_each(PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code(page))
    assert [link for link in links if not leads_somewhere(link, page.parent, page)] == []


def test_the_pages_that_code_and_notebooks_name_exist():
    patterns = "orchestrator/**/*.py", "endpoint_functions/**/*.py", "examples/*.py", "*/*.ipynb"
    text = "".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    links = re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text)
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT)] == []


def test_the_index_lists_every_page():
    listed = re.findall(r"^- \[.*?\]\((.*?)\)", (DOCS / "index.md").read_text(), re.M)
    pages = [str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")]
    assert sorted([*listed, "index.md"]) == sorted(pages)


def test_the_generated_parts_are_current():
    stale = [page.name for page in generate.PAGES if generate.renewed(page) != page.read_text()]
    assert stale == [], "run: python -m docs.generate"


def test_the_reference_has_every_public_name_and_command():
    marks = [mark for page in generate.PAGES for mark in generate.PART.findall(page.read_text())]
    parts = {name for mark in marks for name in mark.split(", ")}
    tabled = {kind.__name__ for kind in algorithms.ALGORITHMS.values()}
    assert parts == {*generate.PUBLIC, *generate.COMMANDS, "shared arguments"} - tabled


@pytest.mark.parametrize("function", [Site, Training, Federation.train])
def test_the_reference_explains_every_argument(function):
    page = (DOCS / "reference/python.md").read_text()
    names = inspect.signature(function).parameters.keys() - {"self"}
    assert [name for name in names if f"\n| `{name}` | " not in page] == []


@pytest.mark.parametrize("kind", algorithms.ALGORITHMS.values())
def test_the_tables_of_algorithms_give_the_real_defaults(kind):
    page = (DOCS / "reference/algorithms.md").read_text()
    [written] = re.findall(rf"^\| `{kind.__name__}\((.*?)\)`", page, re.M)
    keywords = ast.parse(f"call({written})", mode="eval").body.keywords
    parameters = inspect.signature(kind).parameters.values()
    assert {each.arg: ast.literal_eval(each.value) for each in keywords if each.arg} == {
        each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD
    }
