"""The study's file, and the commands that write, show, approve and audit it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import endpoint_functions.data
from endpoint_functions.locked import audit
from endpoint_functions.study.file import checked_study, parse_study, read_study, study_bytes
from endpoint_functions.study.terms import DATA_OPTIONS, SITE_PATHS
from orchestrator import FedspanError
from tests.cli.commands import write
from tests.locked.clinics import agree_on, fedspan, write_experiment
from tests.locked.test_gate import JSON, SEEDED, changed, places_in
from tests.locked.test_runs import NET, locked_run

OWN = 'model = "net.py:Net"'


def written(clinics, *experiment, **options):
    fedspan("study", "write", write_experiment(clinics, *experiment, **options))
    return read_study(Path("heart.study"))


def shown():
    return " ".join(fedspan("study", "show", "heart.study").split())


def test_the_code_covers_the_terms_and_not_the_rates(clinics):
    base = 'model = "logistic"\nalgorithm = "FedAdam"'
    code = written(clinics, base).code
    assert len(code.replace("-", "")) == 32
    free = "\nrounds = 7\nseed = 3\ntraining = { lr = 0.5, epochs = 3, batch_size = 8 }\nstudy = {}"
    faster = base.replace('"FedAdam"', '{ name = "FedAdam", server_lr = 0.7 }')
    assert written(clinics, faster + free, site="training = { lr = 0.1 }").code == code
    others = [
        written(clinics[:1], base),
        written(clinics, base, 'label = "pain"'),
        written(clinics, base, site='role = "train"\nstore = "/shared"'),
        written(clinics, base.replace("logistic", "mlp")),
        written(clinics, base.replace("FedAdam", "FedYogi")),
        *(
            written(clinics, f"{base}\n{line}")
            for line in (
                "study = { min_samples = 19 }",
                "study = { min_count = 4 }",
                "study = { expires = 2999-01-01 }",
                "training = { optimizer = 'adam' }",
                "secure_sum = true",
                "privacy = { epsilon = 3 }",
                "objective = 'regression'",
            )
        ),
    ]
    assert len({code, *(study.code for study in others)}) == len(others) + 1
    assert Path(clinics[0].folder.parents[1], "researcher.pem").stat().st_mode & 0o777 == 0o600


def test_it_holds_the_exact_bytes_of_every_file_that_the_code_imports(clinic):
    source = ("import helpers.sizes  # Größe\n" + NET).replace("\n", "\r\n").encode("utf-8-sig")
    Path("net.py").write_bytes(source)
    write("helpers/sizes.py", "WIDTH = 3\n")
    write("watch.py", "def watch(record): pass")
    study = written([clinic], OWN + '\non_round = "watch.py:watch"')
    assert {path: text.encode() for path, text in study.files.items()} == {
        "helpers/__init__.py": b"",
        "helpers/sizes.py": b"WIDTH = 3\n",
        "net.py": source,
    }


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('source = "/data/other.csv"', "names its own data. Leave out source"),
        ('root = "/"', "names its own data. Leave out root"),
        ('test = "/etc/passwd"', "--path test=PATH"),
        ('images = "/home"', "--path images=PATH"),
        ('tokenizer = "someone/theirs"', "--path tokenizer=PATH"),
        ("clients = 50", "one client that nobody else may divide"),
        ('clients = 2, partition = "mapping:/x"', "one client that nobody else may divide"),
        ("environment = { id = 'x' }", "cannot give the data the option environment"),
    ],
)
def test_a_study_cannot_name_a_place_or_divide_the_data(clinic, data, words):
    with pytest.raises(FedspanError, match=words):
        written([clinic], data=data)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("study = { expires = 2020-01-01 }", "has passed"),
        ('study = { expires = "next June" }', "expires"),
        ("study = { min_cuont = 3 }", "Did you mean 'min_count'"),
        ("study = { min_count = 30 }", "min_samples must be at least min_count, 30"),
        ("privacy = { noise = 1.0 }", "needs epsilon"),
        ("training = { max_samples = 19 }", "max_samples is 19.*lower study.min_samples"),
        ('objective = "dqn"', "runs no environment"),
    ],
)
def test_mistakes_in_the_experiment_are_named(clinic, text, words):
    with pytest.raises(FedspanError, match=words):
        written([clinic], text)


@pytest.mark.parametrize("file", ["my-net.py", "json.py"])
def test_a_file_that_cannot_be_imported_by_its_name_is_refused(clinic, file):
    write(f"code/{file}", NET)
    with pytest.raises(FedspanError, match=f"{file} by its name.*Rename the file"):
        written([clinic], f'model = "code/{file}:Net"')


def test_a_study_can_give_every_option_that_a_reader_of_files_takes():
    asking = r'(?:request\.(?:option|names|flag)\(|bounded\(request, )"(\w+)"'
    readers = Path(endpoint_functions.data.__file__).parent.rglob("*.py")
    texts = (path.read_text() for path in readers if path.name != "environments.py")
    options = {option for text in texts for option in re.findall(asking, text)}
    assert "scale" in options
    assert options <= {*DATA_OPTIONS, *SITE_PATHS}


def test_it_does_not_overwrite_what_is_not_a_study(clinic):
    before = write_experiment([clinic]).read_text()
    fedspan("study", "write", "heart.toml", "--out", "new/heart.study")
    for out in ("heart.toml", "new"):
        with pytest.raises(FedspanError, match="is not a study"):
            fedspan("study", "write", "heart.toml", "--out", out)
    assert Path("heart.toml").read_text() == before


def test_a_study_of_built_in_parts_has_no_code_to_read(clinics):
    written(clinics, 'model = "logistic"\nstudy = { expires = 2999-06-30, min_samples = 30 }')
    text = shown()
    for words in (
        "There is no code to read",
        "Until the end of 2999-06-30",
        "The model predicts 'disease'",
        f"'south' trains, at {clinics[1].address}",
        "at least 30 patients",
        "There is no differential privacy",
    ):
        assert words in text


@pytest.mark.slow
def test_show_runs_nothing(clinic):
    write("net.py", NET + "\nopen('ran', 'w').close()\n")
    written([clinic], OWN)
    Path("ran").unlink()
    program = (
        "from orchestrator.cli import app\n"
        "app(['study', 'show', 'heart.study'], standalone_mode=False)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "| class Net(nn.Module):" in output
    assert not Path("ran").exists()


def test_show_gives_the_changes_since_the_last_approval(clinic):
    write("net.py", NET)
    code = agree_on([clinic], OWN)
    write("net.py", NET.replace("Tanh", "ReLU"))
    written([clinic], OWN + "\nstudy = { min_count = 2 }")
    lines = fedspan("study", "show", "heart.study").splitlines()
    assert f"Changes since the approval of {code}" in lines
    assert "  - min_count is 2, and was approved as 5." in lines
    edits = [line for line in lines if line.startswith(("  -    ", "  +    "))]
    assert [("Tanh" in line, "ReLU" in line) for line in edits] == [(True, False), (False, True)]


def test_approving_says_which_earlier_studies_stay_in_force(clinic):
    code = agree_on([clinic])
    assert "stays in force" not in clinic.approve()
    written([clinic], 'model = "logistic"\nstudy = { min_count = 10 }')
    assert f"fedspan study revoke {code} --endpoint north" in " ".join(clinic.approve().split())
    fedspan("study", "revoke", code, "--endpoint", "north")
    assert "stays in force" not in clinic.approve()


def test_show_says_what_a_secure_sum_does_not_cover(open_clinics):
    text = write_experiment(open_clinics(30, 30, 30), "secure_sum = true").read_text()
    fedspan("study", "write", write("heart.toml", text + 'role = "test"'))
    assert "With two, each can work out the other's" in shown()
    assert "its own figures leave unmasked" in shown()


def test_no_statement_can_hide_from_the_reader(clinic):
    fields = written([clinic]).model_dump()
    hiding = "x = 1  # harmless\rimport os\ny = '\x1b[2K\u202e\u200b'\n"
    Path("heart.study").write_bytes(
        study_bytes(checked_study(fields | {"files": {"a.py": hiding}}))
    )
    lines = fedspan("study", "show", "heart.study").splitlines()
    assert lines[-2:] == ["    2 | import os", r"    3 | y = '\x1b[2K\u202e\u200b'"]
    for change in (
        {"files": {"a.py": "# coding: utf-7\n# +AAo-import os\n"}},
        {"files": {"../a.py": ""}},
        {"training": {"loop": {"code": "os:system"}}},
        {"objective": {"name": "classification", "options": {"x": {"code": "os:system"}}}},
    ):
        with pytest.raises(FedspanError):
            checked_study(fields | change)


@pytest.mark.parametrize(
    "as_mailed",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"\xef\xbb\xbf" + content + b"\n\n",
        lambda content: json.dumps(json.loads(content), sort_keys=True).encode(),
    ],
)
def test_what_mail_does_to_a_file_changes_nothing(clinic, as_mailed):
    write("net.py", NET)
    study = written([clinic], OWN)
    assert parse_study(as_mailed(study_bytes(study)), "it") == study


def test_any_edit_of_the_file_is_refused_or_changes_nothing(clinic):
    write("net.py", NET)
    study = written([clinic], OWN)
    content = study_bytes(study)
    fields = json.loads(content)

    def check(edited):
        try:
            assert parse_study(edited, "it").model_dump() == study.model_dump()
        except FedspanError as error:
            assert str(error).startswith("it ")

    @SEEDED
    @given(st.sampled_from(list(places_in(fields))), JSON)
    def edit_a_value(path, value):
        check(json.dumps(changed(fields, path, value)).encode())

    @SEEDED
    @given(st.integers(0, len(content)), st.integers(0, 9), st.binary(max_size=3))
    def edit_bytes(start, length, new):
        check(content[:start] + new + content[start + length :])

    edit_a_value()
    edit_bytes()
    with pytest.raises(FedspanError, match="was changed after it was written"):
        parse_study(content.replace(b"Tanh", b"ReLU"), "it")
    with pytest.raises(FedspanError, match="newer fedspan"):
        parse_study(content.replace(b'"format": 1', b'"format": 3'), "it")


def test_approve_needs_the_site_its_data_and_a_yes(clinics):
    north, south = clinics
    written([north])
    approve = ["study", "approve", "heart.study", "--endpoint"]
    for arguments, words in (
        (["south", "--data", south.data, "--yes"], "not among the sites"),
        (["north", "--yes"], "Name it with --data"),
        (["north", "--data", "absent.csv", "--yes"], "No such file"),
        (["north", "--data", north.data, "--path", "root=.", "--yes"], "--path takes"),
        (["north", "--data", north.data, "--without-privacy"], "no terminal to ask at"),
    ):
        with pytest.raises(FedspanError, match=words):
            fedspan(*approve, *arguments)
    assert north.log == south.log == []
    with pytest.raises(FedspanError, match="approved no study"):
        locked_run()


def test_the_site_gives_its_own_test_file(clinics):
    north, south = clinics
    written([north])
    north.approve("heart.study", "--path", f"test={south.data}")
    assert locked_run().history[-1]["test_samples"] == 200


def test_an_approval_that_was_edited_at_the_site_stops_the_gate(clinic):
    code = agree_on([clinic])
    path = clinic.folder / "approvals" / f"{code}.json"
    path.write_text(path.read_text().replace('"min_samples": 20', '"min_samples": 1'))
    with pytest.raises(FedspanError, match="stays at a locked site"):
        locked_run()
    assert "is damaged" in (clinic.workspace / "errors.log").read_text()


def test_the_audit_log_says_who_asked_what_and_what_left(clinic):
    code = agree_on([clinic])
    locked_run()
    entries = json.loads(fedspan("study", "audit", "--endpoint", "north", "--json"))
    assert len(entries) == 1 + len(clinic.traffic)
    assert [entry["bytes"] for entry in entries[1:]] == [
        len(a["sealed"]) for _, a in clinic.traffic
    ]
    rounds = [entry for entry in entries if entry["asked"] == "train"]
    researcher = read_study(Path("heart.study")).researcher
    assert [(e["who"], e["study"], e["round"]) for e in rounds] == [
        (researcher, code, n) for n in (1, 2)
    ]
    assert all("updates" in entry["left"] and entry["files"] > 0 for entry in rounds)
    text = fedspan("study", "audit", "--endpoint", "north")
    assert re.search(r"train, round 2: sent [\d.]+ k?B, the update", text)
    assert "The chain is whole" in text
    assert not clinic.folder.is_relative_to(clinic.workspace)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda lines: lines[1:],
        lambda lines: lines[:-1],
        lambda lines: [],
        lambda lines: [lines[0], lines[2], lines[1], lines[3]],
        lambda lines: [*lines[:2], lines[2].replace("task", "none"), lines[3]],
        lambda lines: [*lines[:3], lines[3].replace("task", "none")],
    ],
)
def test_a_changed_log_shows_even_after_it_has_grown_again(clinic, tamper):
    for number in range(4):
        audit.append(clinic.folder, asked=f"task {number}")
    path = clinic.folder / audit.LOG
    path.write_text("".join(tamper(path.read_text().splitlines(keepends=True))))
    for _ in range(2):
        with pytest.raises(FedspanError, match="not as it was written"):
            fedspan("study", "audit", "--endpoint", "north")
        audit.append(clinic.folder, asked="later")


def test_the_log_shows_why_a_stranger_was_refused_without_the_advice_to_them(clinic):
    written([clinic])
    clinic.ask({"op": "hello"})
    line = fedspan("study", "audit", "--endpoint", "north").splitlines()[1]
    assert re.search(r"request: REFUSED: it has approved no study for this key \(\w+…\)$", line)


def test_approving_reads_the_data_first(clinic):
    written([clinic])
    patients = clinic.data.read_text()
    write(clinic.data, patients.replace("disease", "outcome"))
    with pytest.raises(FedspanError, match=r"nothing is approved.*no column 'disease'"):
        clinic.approve()
    assert clinic.log == []

    write(clinic.data, patients)
    sizes = re.search(r"has (\d+) patients for training and (\d+) patients held", clinic.approve())
    assert sum(map(int, sizes.groups())) == patients.count("\n") - 1


def test_code_that_reads_the_data_runs_only_after_a_yes_of_its_own(clinic):
    write(
        "tidy.py", "def tidy(table):\n    open('ran', 'w')\n    return table.drop(columns='chol')"
    )
    written([clinic], data='label = "disease", prepare = "tidy.py:tidy"')
    flags = ["--endpoint", "north", "--data", clinic.data, "--without-privacy"]
    with pytest.raises(FedspanError, match="no terminal to ask at"):
        fedspan("study", "approve", "heart.study", *flags)
    assert not Path("ran").exists()
    code, _, data = clinic.approve().partition("What leaves of this site's data")
    assert "def tidy" in code and "'age'" in data and "'chol'" not in data


def test_a_line_cut_off_by_a_crash_loses_no_other(clinic):
    audit.append(clinic.folder, asked="first")
    with (clinic.folder / audit.LOG).open("a") as log:
        log.write('{"format": 1, "ti')
    audit.append(clinic.folder, asked="second")
    found = audit.read(clinic.folder)
    assert [entry["asked"] for entry in found.entries] == ["first", "second"]
    assert found.faults == ["line 2 cannot be read: it was changed, or cut off by a crash"]
