"""Studies over three real locked endpoints, of which the last runs its workers under Slurm."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import pytest

from endpoint_functions.study import terms
from endpoint_functions.wire import sealing
from orchestrator import Data, Federation, FedspanError, Privacy, Run, Site, Training
from orchestrator.endpoints.template import TEMPLATE
from orchestrator.support.home import home, researcher_key
from orchestrator.transport.globus.channel import GlobusChannel
from tests.cli.commands import write
from tests.helpers import assert_same_bits, train
from tests.locked.clinics import agree_on, fedspan, write_experiment, write_patients
from tests.locked.hospitals import SECONDS, Hospital, found_in
from tests.locked.test_analyses import check_the_tutorial
from tests.locked.test_gate import WAYS_IN, changed, with_blob
from tests.locked.test_runs import locked_run, open_run
from tests.services import Endpoint, wait_for
from tests.services.machine import ROOT
from tests.services.slurm import slurm_says
from tests.views.test_notebooks import write_hospitals

pytestmark = [pytest.mark.services, pytest.mark.slow]

HEART = """
def prepare(table):
    disease = table.num.gt(0).map({True: "yes", False: "no"})
    return table.assign(disease=disease).drop(columns=["slope", "ca", "thal", "num"])
"""
COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
COLUMNS += ["slope", "ca", "thal", "num"]


@pytest.fixture(scope="module")
def importable(tmp_path_factory):
    """A folder from which the locked workers would import a module that a task named."""
    return tmp_path_factory.mktemp("importable")


@pytest.fixture(scope="module")
def locked_endpoints(hosted, slurm, importable):
    batch = ["--scheduler=slurm", "--interface=lo"]
    flags = {"cleveland": [f"--setup=export PYTHONPATH={importable}"], "hungarian": [], "va": batch}
    made = [Endpoint(hosted, name) for name in flags]
    hosted.reset()
    with ThreadPoolExecutor(len(made)) as pool:
        try:
            list(pool.map(lambda one: one.register("--locked", *flags[one.name]), made))
            for one in made:
                one.shorten_waits()
            yield made
        finally:
            list(pool.map(Endpoint.stop, [one for one in made if one.id]))


@pytest.fixture
def hospitals(locked_endpoints, service):
    """Each test has new files, and is a new researcher."""
    return [
        Hospital(endpoint, write_patients(f"{endpoint.name}.csv", 300 - 40 * seed, seed))
        for seed, endpoint in enumerate(locked_endpoints)
    ]


def test_the_heart_study_trains_from_the_commands_and_equals_the_open_run(hospitals):
    write_hospitals(Path("uci"))
    write("heart.py", HEART)
    options = f'label = "disease", header = {json.dumps(COLUMNS)}, prepare = "heart.py:prepare"'
    study = 'model = "logistic"\nrounds = 3\nstudy = { expires = 2999-06-30, min_count = 5 }'
    write_experiment(hospitals, study, f'{options}, missing = "mean", holdout = 0.25')
    code = fedspan("study", "write", "heart.toml", "--out", "heart.study").strip()

    def approve(hospital):
        hospital.data = Path(f"uci/processed.{hospital.name}.data").absolute()
        shutil.copy("heart.study", hospital.endpoint.home)
        flags = ["--endpoint", hospital.name, "--data", hospital.data, "--yes"]
        flags.append("--without-privacy")
        return hospital.endpoint.fedspan("study", "approve", "heart.study", *flags).stdout

    with ThreadPoolExecutor() as pool:
        assert all(code in shown for shown in pool.map(approve, hospitals))
    first = hospitals[0].endpoint
    assert "def prepare" in first.fedspan("study", "show", "heart.study").stdout
    assert (
        json.loads(first.fedspan("endpoint", "list", "--json").stdout)[0]["address"]
        == first.address
    )

    fedspan("run", "heart.toml", "--lr", 0.02)
    (folder,) = Path("runs").iterdir()
    run = Run.load(folder)
    import heart

    data = {"header": COLUMNS, "prepare": heart.prepare, "missing": "mean", "holdout": 0.25}
    expected = open_run(hospitals, data=data, rounds=3, training=Training(lr=0.02))
    assert_same_bits(run.model, expected.model)
    for key in ("train_loss", "test_loss", "test_accuracy"):
        assert [row[key] for row in run.history] == [row[key] for row in expected.history]
    assert {event["kind"] for event in run.events} == {"notice"}  # of the small cells withheld
    assert slurm_says("squeue", "--noheader", "--format=%T") == "RUNNING"

    for hospital in hospitals:
        log = json.loads(hospital.study("audit", "--json"))
        trained = [line for line in log if line["asked"] == "train" and line["study"] == code]
        assert {line["who"] for line in trained} == {researcher_key().public}
        assert {line["round"] for line in trained} == {1, 2, 3}
        assert not hospital.refusals and not list(hospital.workspace.glob("run-*"))
    first.fedspan("study", "revoke", code, "--endpoint", "cleveland")
    with pytest.raises(FedspanError, match=f"'cleveland'.*revoked study {code}"):
        fedspan("run", "heart.toml")


def test_the_tutorials_tables_and_forest_plot(hospitals):
    check_the_tutorial({one.name: one for one in hospitals})


def test_three_sites_train_with_a_secure_sum_and_privacy_and_refuse_a_run_without(hospitals):
    both = "secure_sum = true\nprivacy = { epsilon = 3, delta = 1e-5, clip = 1.0 }"
    agree_on(hospitals, f'model = "logistic"\n{both}')
    privacy = Privacy(epsilon=3, delta=1e-5, clip=1.0)
    with Federation.from_study("heart.study") as federation:
        for only, words in [
            ({"privacy": privacy}, "secure_sum is False, and was approved as True"),
            ({"secure_sum": True}, "privacy is none"),
        ]:
            with pytest.raises(FedspanError, match=words):
                federation.train("logistic", rounds=2, **only)
        assert not any("updates" in line.get("left", ()) for one in hospitals for line in one.log)
        run = federation.train(
            "logistic", rounds=2, training=Training(lr=0.05), secure_sum=True, privacy=privacy
        )
    assert [row["samples"] for row in run.history] == [
        sum(one.samples("train") for one in hospitals)
    ] * 2
    assert not any(row.get("test_loss") for row in run.site_history)
    assert [row["site"] for row in run.privacy] == [one.name for one in hospitals]
    assert [row["epsilon"] for row in run.privacy] == pytest.approx([3] * 3, abs=0.1)
    assert all("has spent epsilon" in one.study("audit") for one in hospitals)


WIDE = """
import os, signal
from pathlib import Path
from torch import nn

class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 1900), nn.Linear(1900, 1900), nn.Tanh(), nn.Linear(1900, 2))

    def forward(self, x):
        order = Path(os.environ.get("FEDSPAN_WORKSPACE", "nowhere"), "die")
        if self.training and order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)
"""


def test_a_large_model_a_store_a_killed_worker_and_a_resume_keep_the_bits(hospitals, service):
    in_chunks, by_store = hospitals[1:]
    write("wide.py", WIDE)
    text = write_experiment(hospitals[1:], 'model = "wide.py:Wide"').read_text()
    write("heart.toml", f'{text}store = "shared"\n')
    fedspan("study", "write", "heart.toml")
    for hospital in (in_chunks, by_store):
        hospital.approve()

    options = {"training": Training(lr=0.01, batch_size=128), "evaluate_every": None}
    locked_run("wide.py:Wide", rounds=1, out="run", **options)
    (in_chunks.workspace / "die").touch()
    run = locked_run("wide.py:Wide", rounds=2, out="run", resume=True, **options)
    assert not (in_chunks.workspace / "die").exists()
    assert [(event["kind"], event["site"]) for event in run.events] == [("retry", in_chunks.name)]
    assert_same_bits(run.model, open_run(hospitals[1:], "wide.py:Wide", **options).model)

    def bytes_left(hospital, key):
        return sum(line.get(key, 0) for line in hospital.log)

    assert bytes_left(in_chunks, "bytes") > 2 * 10_000_000
    assert bytes_left(by_store, "bytes") < 100_000 < bytes_left(by_store, "files")
    assert service.traffic()["size_refusals"] == 0
    assert not [path for path in Path("shared").rglob("*") if path.is_file()]


MARKED = """
import torch
from torch import nn

class Marked(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        tag = list(reversed(b"5907-sthgiew-eht-ni-detnalp"))
        self.register_buffer("tag", torch.tensor(tag, dtype=torch.uint8))

    def forward(self, x):
        assert x.ndim == 2, "planted-in-the-code-4183"
        return super().forward(x)
"""
MARKERS = {
    "weights": b"planted-in-the-weights-7095",
    "code": b"planted-in-the-code-4183",
    "column": b"planted_as_a_column_2264",
}


def test_the_service_can_read_no_weight_column_or_code(hospitals, endpoints, service):
    hospital = hospitals[0]
    write("marked.py", MARKED)
    write(hospital.data, hospital.data.read_text().replace("chol", MARKERS["column"].decode()))

    service.reset(record=True)
    at_open = Site(hospital.name, Data(hospital.data, label="disease"), endpoint=endpoints[0].id)
    train([at_open], "marked.py:Marked")
    assert found_in(service.messages(), MARKERS) == set(MARKERS)

    service.reset(record=True)
    agree_on([hospital], 'model = "marked.py:Marked"')
    run = locked_run("marked.py:Marked", rounds=1)
    with Federation.from_study("heart.study") as federation:
        assert MARKERS["column"].decode() in {row["column"] for row in federation.describe().rows}
    same = open_run([hospital], "marked.py:Marked", rounds=1)
    assert_same_bits(run.model, same.model)
    assert len(service.messages()) >= 2 * service.traffic()["tasks"] >= 8
    assert found_in(service.messages(), MARKERS) == set()


def requests_to(hospital, service):
    """What the researcher has sent, opened with the researcher's key."""
    key = sealing.key_for(researcher_key(), hospital.key, "to site")
    texts = re.findall(rb'sealed\\": \\"([^\\]+)', b"".join(service.messages()))
    for text in texts:
        try:
            yield sealing.read_frame(sealing.authenticate(text.decode(), key))["request"]
        except sealing.BrokenSealError:  # an answer
            continue


SETUPS = [
    ("terms", "objective", {"name": "dqn", "options": {"environment": "os:CartPole-v1"}}),
    ("terms", "learner", {"code": "os:system"}),
    ("training", "processes", 64),
    ("training", "loader_workers", 64),
    ("training", "compile", True),
    ("training", "max_samples", 1),
]
JOBS = [(["model"], {"code": 0}), (["model", "name"], "someone/their-model")]
JOBS += [(["schema", "tokenizer"], {"kind": "site"}), (["backbone"], {"weight": "0"})]


def test_every_way_in_is_refused_and_logged(hospitals, service):
    hospital = hospitals[0]
    agree_on([hospital])
    service.reset(record=True)
    locked_run(rounds=1, evaluate_every=None)
    sent = list(requests_to(hospital, service))
    survey, training = (
        next(one for one in sent if one.get("task", {}).get("kind") == kind)
        for kind in ("survey", "train")
    )
    run, ask = training["run"], changed(training, ["task", "kind"], "ask")
    requests = [changed(training, path, value) for path, value in WAYS_IN]
    requests += [
        changed(ask, ["task", "arguments"], {"method": "__init__"}),
        {"op": "carry", "run": run, "step": "__init__", "inbound": {"carrier": "chunks"}},
        {"op": "probe", "run": run, "lock": "../outside"},
    ]
    edited = [
        with_blob(survey, "site", lambda setup, edit=edit: changed(setup, edit[:2], edit[2]))
        for edit in SETUPS
    ]
    edited += [
        with_blob(training, "job", lambda job, edit=edit: changed(job, *edit)) for edit in JOBS
    ]
    # Under the ids that they had, these would get the remembered answers.
    requests += [changed(one, ["task", "id"], f"0000001-{n}") for n, one in enumerate(edited)]

    launch = time.time_ns()
    with hospital.connected(), ThreadPoolExecutor(len(requests)) as pool:
        assert "reply" in hospital.ask(survey, launch=launch)
        answers = list(pool.map(lambda request: hospital.ask(request, launch=launch), requests))
        for request, answer in zip(requests, answers, strict=True):
            assert answer["error"]["type"] == "RefusalError", (request, answer)
        assert len(hospital.refusals) == len(requests)

        clearing = {"op": "clear", "run": run, "keep_states": []}
        assert "started again" in hospital.ask(clearing, launch=launch - 1)["error"]["message"]
        as_if_open = {
            "op": "hello",
            "package": "0" * 32,
            "source": "UEsDBA==",
            "workspace": "elsewhere",
        }
        assert hospital.answer(as_if_open).keys() == {"locked", "key", "refused"}
        assert hospital.ask(training, launch=launch)["reply"]["updates"]
        assert "freed" in hospital.ask(clearing, launch=launch)
    assert not [
        *hospital.endpoint.home.rglob("*outside*"),
        *hospital.endpoint.home.rglob("elsewhere"),
    ]


def test_other_data_an_edited_file_another_key_and_an_expired_study_are_refused(
    hospitals, monkeypatch
):
    hospital = hospitals[0]
    write("marked.py", MARKED)
    model = 'model = "marked.py:Marked"'
    agree_on([hospital], model)

    def refused(words):
        before = len(hospital.refusals)
        with pytest.raises(FedspanError, match=words):
            fedspan("run", "heart.toml")
        assert len(hospital.refusals) > before

    write_experiment([hospital], model, 'label = "pain", categorical = ["age"]')
    refused("data.label at 'cleveland' is 'pain', and was approved as 'disease'")
    write_experiment([hospital], model)
    write("marked.py", f"{MARKED}\nimport os\n")
    refused(r"the file marked\.py was edited")

    write(
        "edited.study", Path("heart.study").read_text().replace('"min_count": 5', '"min_count": 1')
    )
    with pytest.raises(FedspanError, match=r"changed|edited"):
        hospital.approve("edited.study")

    write("marked.py", MARKED)
    (home() / "researcher.pem").unlink()
    refused("approved no study for your key")

    # Only the site's workers know that the last day has passed.
    long_ago = terms.datetime(2020, 6, 1)
    clock = type("Clock", (), {"now": lambda zone: long_ago.replace(tzinfo=zone)})
    monkeypatch.setattr(terms, "datetime", clock)
    agree_on([hospital], 'model = "logistic"\nstudy = { expires = 2020-06-30 }')
    refused("expired after 2020-06-30")
    assert not any("updates" in line.get("left", ()) for line in hospital.log)


def send_code(endpoint, folder):
    """What each way of sending code returned, and the ways by which it ran."""
    traces = folder / endpoint.name
    traces.mkdir()
    endpoint.service.reset()  # the rate's window
    command = [sys.executable, "-m", "tests.services.sends_code", endpoint.id, traces]
    outcomes = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=SECONDS))
    return outcomes, {trace.name for trace in traces.iterdir()}


def test_code_that_an_open_endpoint_runs_does_nothing(hospitals, endpoints, importable):
    pickles = {"dill function", "dill argument", "combined argument"}
    _, ran = send_code(endpoints[0], importable)
    assert ran == {"source", "source as an argument", "result serializer", *pickles}

    outcomes, ran = send_code(hospitals[0].endpoint, importable)
    assert ran == set()
    for way in ("source", "result serializer", "resource specification"):
        assert {"locked", "refused"} <= outcomes[way].keys()
    for way in pickles:
        assert "disabled by current configuration" in outcomes[way]
    for way in ("source as an argument", "second argument", "keyword"):
        assert "TypeError" in outcomes[way]


def test_the_submitter_cannot_fill_in_the_template(hospitals, service):
    config = {"worker_init": "true"}
    with closing(GlobusChannel(hospitals[0].endpoint.id, endpoint_config=config)) as channel:

        def refusal():
            # The service hears of a failed start later, and tells the next submit.
            call = channel.call({})
            wait([call], timeout=1)
            return call.done() and call.exception()

        assert "Additional properties are not allowed" in str(wait_for(refusal, "the refusal"))
    assert hospitals[0].log == []


def test_a_broken_lock_stays_down(locked_endpoints, service):
    endpoint = locked_endpoints[1]
    template = endpoint.folder / TEMPLATE
    whole = template.read_text()
    endpoint.stop()
    service.reset()
    try:
        documented = "globus_compute_sdk.serialize.PureSourceTextInspect"
        template.write_text(whole.replace("endpoint_functions.lock.InstalledGate", documented))
        by_fedspan = endpoint.fedspan("endpoint", "start", endpoint.name, check=False)
        for refused in (by_fedspan, endpoint.plainly("start", endpoint.name, "--detach")):
            assert refused.returncode == 1
            assert "stays down, because its lock failed the test" in refused.stderr
            assert "Traceback" not in refused.stderr
        assert not (endpoint.folder / "daemon.pid").exists()
        assert service.traffic()["PUT /v3/endpoints/ID"] == 0
    finally:
        template.write_text(whole)
        endpoint.start()
