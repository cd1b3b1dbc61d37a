"""A ledger never shows less than has left its site, whatever becomes of the replies."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from endpoint_functions.privacy.ledger import Ledger, spent
from endpoint_functions.site.workspace import Workspace
from endpoint_functions.train.private.randomness import SecretRandom
from orchestrator import Federation, FedspanError, Privacy, Run, Training
from orchestrator.schedules import Sync
from orchestrator.session.placement import placed
from orchestrator.session.session import Session
from orchestrator.training import temporary_session
from tests.cli.commands import write
from tests.faults import Scripted, is_training, kind_of, once
from tests.helpers import blobs, site, small_net, train
from tests.locked.clinics import agree_on, fedspan
from tests.locked.conftest import clinic, open_clinics  # noqa: F401

pytestmark = pytest.mark.slow  # importing Opacus alone takes seconds

UNITS = pytest.mark.parametrize("unit", ["sample", "client"])


class Killed(BaseException):
    """Nothing at a site catches it, as nothing catches a kill."""


def scripted(script=None, name="a", **options):
    executor = Scripted(script, **options)
    return site(name, blobs(40), executor=executor, workspace=Path(name).absolute())


def account(name="a"):
    [path] = Path(name, "ledgers").glob("*.jsonl")
    [row] = spent(path)
    return row


def resumed(sites, unit="sample", rounds=3, out="run", **options):
    options.setdefault("privacy", Privacy(noise=2, unit=unit))
    return train(sites, small_net(), rounds=rounds, out=out, resume=True, **options)


def forget_replies(name="a"):
    for path in Path(name).glob("run-*/tasks/*.reply"):
        path.unlink()


@UNITS
def test_a_duplicate_is_free_and_work_done_again_is_charged(unit):
    answers = []

    def thrice(request, run):
        if is_training(request, round=2):
            answers.extend([run(request), run(request)])
            assert account()["charges"] == 2
            forget_replies()
            answers.append(run(request))
        return run(request)

    run = resumed([scripted(thrice)], unit)
    first, duplicate, again = (answer["outbound"] for answer in answers)
    assert first == duplicate != again
    assert account()["charges"] == 4 and run.privacy[0]["epsilon"] == account()["epsilon"]


@UNITS
def test_the_charge_is_on_disk_before_any_reply_is(unit, monkeypatch):
    write_reply, seen = Workspace.write_reply, []

    def watching(workspace, task, *rest):
        if task.kind == "train":
            seen.append((task.round, account()["charges"]))
        write_reply(workspace, task, *rest)

    monkeypatch.setattr(Workspace, "write_reply", watching)
    resumed([scripted()], unit)
    assert seen == [(1, 1), (2, 2), (3, 3)]


@UNITS
def test_a_reply_that_is_refused_or_never_read_is_charged_and_shown(unit):
    def spoiling(request, run):
        answer = run(request)
        if is_training(request, round=2):
            answer["reply"]["updates"] = []
        if is_training(request, round=3):
            answer["reply"] = {"task": None}
        return answer

    sites = [scripted(spoiling), scripted(name="b")]
    run = resumed(sites, unit, schedule=Sync(quorum=1))
    assert [record["clients"] for record in run.history] == [2, 1, 1]
    assert account()["charges"] == 3
    assert [row["epsilon"] for row in run.privacy] == [account("b")["epsilon"]] * 2


@UNITS
@pytest.mark.parametrize("moment", ["before the charge", "after the charge", "after the reply"])
def test_a_kill_at_any_moment_leaves_at_least_what_was_released(unit, moment, monkeypatch):
    released, is_due = Counter(), once(lambda request: is_training(request, round=2))
    append = Ledger.append

    def dying_append(ledger, charges):
        if moment == "after the charge":
            append(ledger, charges)
        raise Killed

    def script(request, run):
        is_killed = is_due(request)
        with monkeypatch.context() as patch:
            if is_killed and moment != "after the reply":
                patch.setattr(Ledger, "append", dying_append)
            try:
                answer = run(request)
            except Killed:
                raise RuntimeError("the worker is gone") from None
        if is_training(request) and answer["reply"]["blobs"]:
            released[json.dumps(answer["outbound"])] += 1
            assert account()["charges"] >= len(released)
        if is_killed:
            forget_replies()
            raise RuntimeError("the worker is gone")
        return answer

    run = resumed([scripted(script)], privacy=Privacy(epsilon=3, unit=unit))
    # The charge for the lost work takes the place of the last round.
    rounds = 3 if moment == "before the charge" else 2
    assert (len(run.history), account()["charges"]) == (rounds, 3)
    assert len(released) == (2 if moment == "after the charge" else 3)
    assert 2.97 < run.privacy[0]["epsilon"] == account()["epsilon"] <= 3


def test_a_ledger_outlasts_cleaning_and_serves_a_copy_of_the_run_but_must_not_be_lost():
    sites = [scripted()]
    resumed(sites, rounds=1)
    assert [path.name for path in Path("a").iterdir() if "run-" in path.name] == []
    shutil.copytree("run", "copy")
    resumed(sites, rounds=2)
    assert resumed(sites, rounds=2, out="copy").privacy[0]["epsilon"] == account()["epsilon"]
    assert account()["charges"] == 3
    shutil.rmtree("a/ledgers")
    with pytest.raises(FedspanError, match=r"its ledger now shows less\. Restore"):
        resumed(sites)
    assert Run.load("run").privacy[0]["epsilon"] > 0


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_site_whose_ledger_is_purged_during_the_run_begins_no_other(joins_late, monkeypatch):
    def purging(request, run):
        if is_training(request, round=2):
            shutil.rmtree("a/ledgers")
        return run(request)

    def take_survey(session, exchange):
        if not (joins_late and exchange.site.name == "a"):
            taken(session, exchange)

    taken = Session._take_survey
    monkeypatch.setattr(Session, "_take_survey", take_survey)
    run = resumed([scripted(purging), scripted(name="b")], schedule=Sync(quorum=1))
    assert [record["clients"] for record in run.history] == [2, 1, 1]
    assert re.search("privacy ledger .* is missing", run.events[0]["message"])
    assert not Path("a/ledgers").exists()
    assert run.privacy[0]["epsilon"] == run.history[0]["epsilon"]


@pytest.mark.parametrize("round_", [1, 2])
def test_a_resumed_secure_sum_pays_nothing_for_remembered_replies(round_):
    is_due = once(lambda request: is_training(request, round=round_))

    def losing(request, run):
        answer = run(request)
        lost = {"error": {"type": "Killed", "message": "the worker died", "ours": True}}
        return lost if is_due(request) else answer

    sites = [scripted(losing), scripted(name="b"), scripted(name="c")]
    with pytest.raises(FedspanError, match="the worker died"):
        resumed(sites, privacy=Privacy(3), secure_sum=True)
    assert resumed(sites, privacy=Privacy(3), secure_sum=True).status == "finished"
    assert [account(name)["charges"] for name in "abc"] == [3, 3, 3]


def test_work_that_is_cut_off_before_it_can_leave_costs_nothing(monkeypatch):
    is_due = once(lambda request: is_training(request, round=2))

    def dying(*_):
        raise Killed

    def script(request, run):
        with monkeypatch.context() as patch:
            if is_due(request):
                patch.setattr(SecretRandom, "add_noise", dying)
            try:
                return run(request)
            except Killed:
                raise RuntimeError("the worker is gone") from None

    run = resumed([scripted(script)], privacy=Privacy(epsilon=3))
    assert (run.status, run.events[0]["kind"], account()["charges"]) == ("finished", "retry", 3)


def test_work_whose_masks_keep_it_back_costs_nothing():
    is_due = once(lambda request: is_training(request, round=2))

    def losing(request, run):
        answer = run(request)
        if is_due(request):
            forget_replies()
            raise RuntimeError("the worker is gone")
        return answer

    run = resumed([scripted(losing), scripted(name="b")], secure_sum=True)
    assert "new attempt" in str(run.events)
    assert account()["charges"] == account("b")["charges"] == 4


def test_a_run_that_its_budget_ends_is_evaluated_at_its_last_round():
    sites = [site("a", (blobs(40), blobs(30, seed=1)))]
    run = resumed(sites, rounds=50, evaluate_every=50, privacy=Privacy(epsilon=5, noise=2))
    assert run.status == "stopped" and 1 < len(run.history) < 50
    with Federation(sites) as federation:
        loss = federation.evaluate(run.model)["test_loss"]
    saved = Run.load("run").history
    assert [record["test_loss"] for record in saved[-2:]] == [None, pytest.approx(loss)]
    assert saved[-1]["sites"][0]["test_loss"] == pytest.approx(loss)


def test_no_round_is_begun_that_a_callback_might_discard():
    sites = [scripted()]
    resumed(sites, on_round=lambda record: True)
    assert account()["charges"] == 1
    assert [kind_of(request) for request in sites[0].executor.requests].count("ledger") == 1


def test_at_a_locked_site_the_budget_is_the_datas(clinic):  # noqa: F811
    def run(epsilon, rounds=4, **options):
        with Federation.from_study("heart.study") as federation:
            privacy, training = Privacy(epsilon=epsilon), Training(steps=2)
            return federation.train(
                "logistic", rounds=rounds, training=training, privacy=privacy, **options
            )

    agree_on([clinic], 'model = "logistic"\nprivacy = { epsilon = 2 }')
    half = run(2, on_round=lambda record: record["round"] == 2).privacy[0]["epsilon"]
    second = run(2)
    assert second.status == "finished" and 1 < half < second.history[0]["epsilon"]
    assert 1.9 < second.privacy[0]["epsilon"] <= 2
    with pytest.raises(FedspanError, match=r"is spent.*the total over all runs and studies"):
        run(2, rounds=1)
    agree_on([clinic], 'model = "logistic"\nprivacy = { epsilon = 3 }')
    assert 2 < run(3).privacy[0]["epsilon"] <= 3
    [path] = clinic.folder.glob("ledgers/*.jsonl")
    assert [(row["runs"], row["charges"]) for row in spent(path)] == [(3, 10), (3, 3)]
    assert "epsilon" in fedspan("study", "audit", "--endpoint", clinic.name)
    path.unlink()
    with pytest.raises(FedspanError, match=r"ledger.* is missing"):
        run(3)
    assert not path.exists()


def test_no_request_chooses_which_rows_a_locked_site_holds_out(clinic, monkeypatch):  # noqa: F811
    """Or a patient could spend both budgets. Without privacy, the loss shows which rows it is."""
    write("shuffling.py", "def prepare(table):\n    return table.sample(frac=1)\n")
    data = 'label = "disease", prepare = "shuffling.py:prepare"'
    agree_on([clinic], data=data)
    with Federation.from_study("heart.study") as federation:
        run = federation.train("logistic", rounds=1)
        before = [{"name": "other", "index": 0, "first_client": 0, "clients": 7}]
        monkeypatch.setattr(temporary_session, "placed", lambda sites: placed(sites, before))
        renumbered = federation.evaluate(run)
    assert renumbered["test_loss"] == pytest.approx(run.history[0]["test_loss"], abs=1e-6)
