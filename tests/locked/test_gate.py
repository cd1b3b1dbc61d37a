"""The gate against a service that changes messages, and a researcher who writes their own."""

import base64
import copy
import hashlib
import json
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from endpoint_functions.common import bounded_json
from endpoint_functions.common.bounded_json import load_bounded
from endpoint_functions.common.keys import KeyPair
from endpoint_functions.locked import gate
from endpoint_functions.wire import chunks, sealing
from orchestrator import FedspanError
from orchestrator.algorithms import Scaffold
from orchestrator.support.home import researcher_key
from tests.helpers import assert_same_bits
from tests.locked.clinics import agree_on
from tests.locked.test_runs import locked_run, open_run

SEEDED = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
HOSTILE = ["../../outside", "/etc/passwd", "disk", "call", "__class__", "os:system"]
WORDS = st.text(max_size=8) | st.sampled_from(HOSTILE)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**70) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def flipped(text, place=70):
    return text[:place] + ("A" if text[place] != "A" else "B") + text[place + 1 :]


@pytest.fixture
def training_request(clinic):
    """A first round's request, which the site would carry out: its survey has been sent."""
    agree_on([clinic])
    locked_run(rounds=1)
    requests = [message["request"] for message, _ in clinic.messages]
    survey, training = (
        next(one for one in requests if one.get("task", {}).get("kind") == kind)
        for kind in ("survey", "train")
    )
    assert "reply" in clinic.ask(survey)
    return training


def test_the_service_sees_no_name_and_no_weight(clinics):
    agree_on(clinics)
    run = locked_run(evaluate_every=None)
    weights = next(run.model.parameters()).detach().numpy().tobytes()[:8]
    for envelope, answer in clinics[0].traffic:
        assert envelope.keys() == {"protocol", "from", "sealed"}
        assert answer.keys() == {"locked", "sealed"}
        raw = base64.b64decode(envelope["sealed"]) + base64.b64decode(answer["sealed"])
        assert not any(word in raw for word in (b"disease", b"chol", b"train", b"weight", weights))


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["request", "answer", "swap", "reflect", "twice", "replay"])
def test_a_changed_swapped_or_replayed_message_has_no_effect(clinics, harm):
    agree_on(clinics)
    clinic, calls = clinics[0], []

    def service(envelope):
        calls.append(envelope)
        if len(calls) % 3 or len(calls) < 3:
            return clinic.answer(envelope)
        if harm == "request":
            return clinic.answer(envelope | {"sealed": flipped(envelope["sealed"])})
        if harm == "swap":
            return clinic.traffic[-1][1]
        if harm == "reflect":
            return {"locked": 2, "sealed": envelope["sealed"]}
        for earlier in calls[:-1] if harm == "replay" else [envelope] if harm == "twice" else []:
            clinic.answer(earlier)
        answer = clinic.answer(envelope)
        return answer | {"sealed": flipped(answer["sealed"])} if harm == "answer" else answer

    clinic.service = service
    assert_same_bits(locked_run(rounds=4).model, open_run(clinics, rounds=4).model)


@pytest.mark.slow
def test_a_whole_run_replayed_does_no_work_and_frees_nothing(clinic):
    agree_on([clinic], 'model = "logistic"\nalgorithm = "Scaffold"')
    locked_run(out="run", algorithm=Scaffold())
    first = [envelope for envelope, _ in clinic.traffic]

    def files():
        return {path: path.read_bytes() for path in clinic.workspace.rglob("*") if path.is_file()}

    before = files()
    answers = [clinic.opened_answer(envelope, clinic.answer(envelope)) for envelope in first]
    assert files() == before
    assert not any("reply" in answer for answer in answers)

    def replay(record):
        for envelope in first:
            assert (
                "started again"
                in clinic.opened_answer(envelope, clinic.answer(envelope))["error"]["message"]
            )

    run = locked_run(out="run", rounds=4, resume=True, algorithm=Scaffold(), on_round=replay)
    assert_same_bits(run.model, open_run([clinic], rounds=4, algorithm=Scaffold()).model)


def test_a_duplicate_gets_the_remembered_answer(clinic, training_request):
    first = clinic.ask(training_request)
    envelope = clinic.traffic[-1][0]
    assert first["reply"]["updates"]
    assert clinic.opened_answer(envelope, clinic.answer(envelope)) == first


def test_a_request_that_has_expired_is_not_carried_out(clinic, training_request):
    assert "expired" in clinic.ask(training_request, expires=time.time() - 1)["again"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"error": {"type": "KeyError", "message": "x"}}, "does not answer as a locked site"),
        ({"locked": 3, "refused": "\x1b[2J"}, "speaks protocol 3, and this one 2. Upgrade yours"),
        ({"locked": 2, "key": "0" * 64, "refused": ""}, "its key is not the one in its address"),
        ({"locked": 2, "sealed": "AAAA"}, "were changed on their way"),
    ],
)
def test_an_answer_that_is_not_the_sites_names_the_cause(clinic, answer, words):
    agree_on([clinic])
    clinic.service = lambda envelope: answer
    with pytest.raises(FedspanError, match=words):
        locked_run()


def changed(request, path, value):
    request = copy.deepcopy(request)
    place = request
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    return request


STORE = {"carrier": "store", "store": {"kind": "files", "url": "elsewhere"}, "prefix": "fedspan-x"}
WAYS_IN = [
    (["source"], "UEsDBA=="),
    (["package"], "0" * 32),
    (["workspace"], "elsewhere"),
    (["threads"], 64),
    (["run"], "../outside"),
    (["op"], "exec"),
    (["share"], 1),
    (["derive"], [["/etc/passwd", "patch", "target"]]),
    (["derive"], [["base", "patch", "0000001-abc.0.model"]]),
    (["inbound"], {"carrier": "disk"}),
    (["inbound"], STORE),
    (["inbound"], STORE | {"store": {"kind": "proxy", "class": ["os", "system"], "config": {}}}),
    (["inbound", "manifests"], {"../outside": {"size": 0, "pieces": []}}),
    (["task", "id"], "../../outside"),
    (["task", "after"], ["/outside"]),
    (["task", "groups", "model"], "/etc/passwd"),
    (["task", "setup", "site_code"], "code-" + "0" * 64),
    (["task", "shares"], [[0], [0]]),
    (["task", "shares"], [[-1]]),
    (
        ["task", "shares"],
        [[{"client": 0, "turn": 0, "state": "../x", "checkpointed_state": None, "groups": {}}]],
    ),
    (["task", "raw"], True),
    (["task", "kind"], "shell"),
    (["task", "kind"], "personalize"),
    (["task", "sends"], {"model": {"anything": [[300, 5], "float32"]}}),
    (["task", "arguments"], {"code": "0" * 64}),
]


def test_every_way_in_is_refused_and_logged(clinic, training_request, tmp_path):
    ask = changed(training_request, ["task", "kind"], "ask")
    requests = [changed(training_request, path, value) for path, value in WAYS_IN]
    requests += [changed(ask, ["task", "arguments"], {"method": m}) for m in ("kept", "__init__")]
    run = training_request["run"]
    requests += [{"op": "carry", "run": run, "step": "__init__", "inbound": {"carrier": "chunks"}}]
    requests += [{"op": "probe", "run": run, "lock": "../outside"}]
    for number, request in enumerate(requests, 1):
        assert clinic.ask(request)["error"]["type"] == "RefusalError", request
        assert len(clinic.refusals) == number
    assert not [*tmp_path.rglob("*outside*"), *tmp_path.rglob("elsewhere")]
    assert clinic.ask(training_request)["reply"]["updates"]


def with_blob(request, part, change):
    """The request with one of its JSON blobs edited, under the name that fits the new content."""
    request = copy.deepcopy(request)
    inbound, old = request["inbound"], request["task"]["setup"][part]
    piece = next(piece for piece in inbound["pieces"] if piece[0] == old)
    content = json.dumps(change(json.loads(base64.b64decode(piece[3])))).encode()
    digest = hashlib.sha256(content).hexdigest()
    name = request["task"]["setup"][part] = f"{part}-{digest}"
    inbound["pieces"].append([name, 0, digest, base64.b64encode(content).decode()])
    inbound["manifests"][name] = {"size": len(content), "pieces": [digest]}
    return request


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["model"], {"code": 0}),
        (["model", "name"], "someone/their-model"),
        (["schema", "family"], "hugging_face"),
        (["schema", "tokenizer"], {"kind": "model", "template": "{{ x }}"}),
        (["schema", "tokenizer"], {"kind": "site"}),
        (["backbone"], {"weight": "0"}),
    ],
)
def test_a_job_cannot_name_another_model_or_a_download(clinic, training_request, path, value):
    request = with_blob(training_request, "job", lambda job: changed(job, path, value))
    assert clinic.ask(request)["error"]["type"] == "RefusalError"


def places_in(value, path=()):
    if path:
        yield path
    if isinstance(value, dict | list) and path[-1:] != ("pieces",):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


@pytest.mark.slow
def test_no_edit_of_a_request_escapes_the_workspace_or_the_log(clinic, training_request, tmp_path):
    places = [path for path in places_in(training_request) if "pieces" not in path]

    def outside():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return {p for p in files if not {clinic.workspace, clinic.folder} & {*p.parents}}

    before = outside()

    @SEEDED
    @given(st.sampled_from(places), JSON)
    def edit(path, value):
        lines = len(clinic.log)
        answer = clinic.ask(changed(training_request, path, value))
        assert len(clinic.log) == lines + 1
        assert answer.keys() <= {"error", "missing", "early", "reply", "outbound", "again"}
        assert str(tmp_path) not in json.dumps(answer)

    edit()
    assert {path for path in outside() if ".hypothesis" not in path.parts} <= before


def test_any_json_from_a_stranger_is_refused_unread(clinic, monkeypatch):
    agree_on([clinic])
    monkeypatch.setenv("FEDSPAN_LOCKED", str(clinic.folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    envelope = {"protocol": 2, "from": researcher_key().public, "sealed": "AAAA"}

    @SEEDED
    @given(JSON | st.builds(lambda k, v: envelope | {k: v}, st.sampled_from([*envelope]), JSON))
    def send(value):
        assert gate.answer(value).keys() == {"locked", "key", "refused"}

    send()
    assert not list(clinic.workspace.iterdir())


def test_a_site_that_cannot_log_does_not_answer(clinic, training_request, monkeypatch):
    monkeypatch.setenv("FEDSPAN_LOCKED", str(clinic.folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path(clinic.folder, "audit.jsonl").unlink()
    clinic.service = gate.answer
    with pytest.raises(FedspanError, match="cannot use its key, approvals or audit log"):
        locked_run()


def test_size_and_nesting_are_refused_before_parsing(clinic, training_request):
    deep = []
    for _ in range(40):
        deep = [deep]
    for value, words in ((deep, "nested more than 32"), ("x" * 2_000_000, "limit is 2,000,000")):
        answer = clinic.ask(changed(training_request, ["task", "options"], {"x": value}))
        assert words in answer["error"]["message"]
    envelope = {"protocol": 2, "from": researcher_key().public, "sealed": "A" * 12_000_004}
    assert "refused" in clinic.answer(envelope)


@pytest.mark.parametrize("content", [b"[" * 10**6, b'"\\"' * 300_000, b'{"a":1,"a":2}', b"\xff"])
def test_hostile_json_is_refused(content):
    with pytest.raises(FedspanError):
        load_bounded(content, 2 * 10**6, "it")


def test_a_text_that_never_ends_is_scanned_once():
    """Scanned again from each of its quotes, it would take hours."""
    unclosed = b'"' + b'\\"' * 300_000
    assert bounded_json._TEXT.match(unclosed).end() == len(unclosed)


def test_brackets_inside_text_are_not_nesting():
    value = {"code": "[" * 100 + '"' + "{" * 100 + "\\"}
    assert load_bounded(json.dumps(value).encode(), 1000, "it") == value


def test_a_full_load_of_chunks_fits_the_services_limit_when_sealed():
    piece = base64.b64encode(bytes(range(250)) * (chunks.PIECE_BYTES // 250)).decode()
    pieces = [["blob", number, "0" * 64, piece] for number in range(7)]
    message = {"request": {"inbound": {"pieces": pieces}, "task": "x" * 400_000}}
    one, other = KeyPair.generate(), KeyPair.generate()
    sealed = sealing.seal(message, sealing.key_for(one, other.public, "to site"))
    assert len(sealed) < 10_000_000
    frame = sealing.authenticate(sealed, sealing.key_for(other, one.public, "to site"))
    assert sealing.read_frame(frame) == message


def test_a_sealed_message_has_one_spelling():
    """Or a replay could pass for a new request."""
    key, digits = bytes(32), "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
    for length in range(3):
        sealed = sealing.seal({"x": "y" * length}, key)
        body = sealed.rstrip("=")
        others = {body[:-1] + digit + sealed[len(body) :] for digit in digits} - {sealed}
        for other in (*others, sealed + "=", sealed + "====", sealed + "\n", " " + sealed):
            with pytest.raises(sealing.BrokenSealError):
                sealing.authenticate(other, key)
