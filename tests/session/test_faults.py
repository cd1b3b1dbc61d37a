"""Whatever a site or the way to it does, a round ends with the right model or a clear error."""

import base64
import errno
import hashlib
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from endpoint_functions.wire.codecs import codecs_for
from endpoint_functions.wire.patch import write_patch
from orchestrator import Federation, FedspanError, Run, Site, Training
from orchestrator.algorithms import LOSP
from orchestrator.schedules import Sync
from orchestrator.transport import caller
from tests.clocks import lift_deadlines, spend, stop_the_sites_clocks
from tests.faults import Scripted, is_training, kind_of, once
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.services.machine import wait_for
from tests.training.toys import Counting, Scalar, constant, half_square


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(caller, "FIRST_RETRY_SECONDS", 0.001)


def three_sites(executor=None, **options):
    """One step of rate 1 takes each to its target. Without "odd", the mean is 2."""
    odd = site("odd", constant(100, 10), executor=executor or Scripted(), **options)
    return [site("a", constant(1, 10)), odd, site("c", constant(3, 10))]


def scalar_run(sites, **options):
    options.setdefault("training", Training(lr=1))
    return train(sites, Scalar(), objective=half_square, **options)


def altering(change):
    def script(request, run):
        answer = run(request)
        if is_training(request):
            change(answer)
        return answer

    return Scripted(script)


def with_blob(write):
    def change(answer):
        (name,) = answer["outbound"]["sizes"]
        write(path := Path("forged"))
        data = path.read_bytes()
        manifest = {"size": len(data), "pieces": [hashlib.sha256(data).hexdigest()]}
        pieces = [[name, 0, base64.b64encode(data).decode()]]
        answer["outbound"] = {
            "sizes": {name: len(data)},
            "manifests": {name: manifest},
            "pieces": pieces,
        }

    return change


def with_weights(weights):
    return with_blob(lambda path: write_patch(path, weights, {}, codecs_for(None)[1]))


def claim_samples(count):
    def change(answer):
        answer["reply"]["updates"][0]["samples"] = answer["reply"]["clients"][0]["samples"] = count

    return change


def resize(size):
    return lambda answer: answer["outbound"].update(
        sizes=dict.fromkeys(answer["outbound"]["sizes"], size)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_weights({"w": torch.tensor([torch.nan])}), "NaN or infinity in 'w'"),
        (with_weights({"v": torch.ones(1)}), "refused"),
        (with_weights({"w": torch.ones(2)}), "refused"),
        (with_weights({"w": torch.ones(1).double()}), "refused"),
        (with_weights({"w": torch.zeros(10_000_000)}), "refused"),
        (with_blob(lambda path: torch.save({"w": torch.ones(1)}, path)), "refused"),
        (claim_samples(10**9), "claims 1,000,000,000 samples"),
        (claim_samples(-1), "malformed"),
        (resize(10**12), "past the limit"),
        (
            lambda answer: answer["outbound"].update(sizes={"../../run.json": 1}),
            "not its task's own",
        ),
        (lambda answer: answer["reply"].update(task="0000000-old"), "another task"),
        (lambda answer: answer["reply"]["clients"][0].update(client=0), "not asked"),
        (lambda answer: answer["reply"]["clients"][0].update(loss=float("nan")), "malformed"),
        (lambda answer: answer["reply"].update(updates=[]), "do not match"),
        (lambda answer: answer["reply"].update(entries={"local": {"loss": "x"}}), "not numbers"),
        (lambda answer: answer.update(reply=[1]), "malformed"),
    ],
)
def test_a_bad_reply_is_refused_and_named(change, cause, caplog):
    run = scalar_run(three_sites(altering(change)))
    assert run.model.w.item() == pytest.approx(2)
    (event,) = run.events
    assert (event["kind"], event["site"]) == ("failure", "odd")
    assert cause in event["message"]
    assert "site 'odd'" in caplog.text


def test_a_site_checks_each_client_before_folding():
    run = scalar_run([site("a", [constant(1, 10), constant("nan", 10), constant(3, 30)])])
    assert run.model.w.item() == pytest.approx(2.5)
    assert "client 'a/1'" in run.events[0]["message"]


def test_an_error_in_the_users_code_is_not_retried():
    executor = Scripted()
    run = scalar_run(three_sites(executor, training={"loop": lambda *_: 1 / 0}))
    assert (run.model.w.item(), executor.count("train")) == (pytest.approx(2), 1)
    assert "ZeroDivisionError" in run.events[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("after_the_work", [False, True])
def test_a_lost_worker_is_retried_and_state_advances_once(after_the_work):
    strikes = once(lambda request: is_training(request, 2))

    def script(request, run):
        if strikes(request):
            if after_the_work:
                run(request)
            raise ConnectionError("worker lost")
        return run(request)

    run = scalar_run(three_sites(Scripted(script)), rounds=3, algorithm=Counting())
    assert [record["turns"] for record in run.history] == [3, 6, 9]
    assert [(e["round"], e["kind"], e["site"]) for e in run.events] == [(2, "retry", "odd")]
    assert_same_bits(run.model, scalar_run(three_sites(), rounds=3, algorithm=Counting()).model)


def test_a_task_that_always_kills_its_worker_is_given_up():
    def script(request, run):
        return 1 / 0 if is_training(request) else run(request)

    run = scalar_run(three_sites(Scripted(script)))
    assert run.model.w.item() == pytest.approx(2)
    assert "7 workers in a row were lost" in run.events[-1]["message"]


def test_a_task_lost_without_a_word_is_sent_again(monkeypatch):
    monkeypatch.setattr(caller, "FIRST_PROBE_SECONDS", 0.2)
    run = scalar_run(three_sites(Scripted(swallow=once(is_training))))
    assert run.history[0]["clients"] == 3
    assert "lost the task" in run.events[0]["message"]


@pytest.mark.slow
def test_a_slow_task_is_not_mistaken_for_a_lost_one(monkeypatch):
    """It lasts until a second probe is sent, by when the answer to the first has been judged."""
    monkeypatch.setattr(caller, "FIRST_PROBE_SECONDS", 0.2)

    def loop(*_):
        Path("begun").touch()
        wait_for(Path("probed again").exists, "the second probe")

    def probes_the_training(request):
        tasks = [sent["task"]["id"] for sent in list(executor.requests) if is_training(sent)]
        return kind_of(request) == "probe" and request["lock"].startswith(tuple(tasks))

    def script(request, run):
        if probes_the_training(request):
            wait_for(Path("begun").exists, "the training")
            answers.append(run(request))
            return answers[-1]
        return run(request)

    def is_a_later_probe(request):
        if not probes_the_training(request) or is_first(request):
            return False
        if answers:
            Path("probed again").touch()
        return True

    answers, is_first = [], once(probes_the_training)
    executor = Scripted(script, swallow=is_a_later_probe, workers=2)
    scalar_run([site("a", constant(1, 4), executor=executor)], training=Training(loop=loop))
    assert [answer["running"] for answer in answers] == [True]
    assert executor.count("train") == 1


def is_odds_training(round):
    return lambda exchange: (exchange.site.name, exchange.task.round) == ("odd", round)


@pytest.mark.slow
def test_a_late_reply_never_counts_and_the_site_rejoins(caplog, monkeypatch):
    lift_deadlines(monkeypatch, unless=is_odds_training(round=1))

    def script(request, run):
        while is_training(request, 1) and late.count("train") < 2:
            time.sleep(0.01)
        return run(request)

    late, schedule = Scripted(script), Sync(quorum=1, deadline=3)
    run = scalar_run(three_sites(late), rounds=2, schedule=schedule, algorithm=Counting())
    assert [(r["who"], r["turns"]) for r in run.history] == [([0, 2], 2), ([0, 1, 2], 5)]
    assert [event["kind"] for event in run.events] == ["absent"]
    assert "site 'odd' did not answer within 3 s" in caplog.text


@pytest.mark.slow
def test_below_quorum_the_run_stops_with_its_checkpoint_whole(monkeypatch):
    lift_deadlines(monkeypatch, unless=is_odds_training(round=2))
    silent = Scripted(swallow=lambda request: is_training(request, 2))
    options = {"rounds": 3, "out": "out", "training": Training(lr=0.5)}
    with pytest.raises(FedspanError, match=r"(?s)2 of the 3.*site 'odd' did not answer"):
        scalar_run(three_sites(silent), schedule=Sync(quorum=3, deadline=3), **options)
    stopped = Run.load("out", Scalar)
    assert (stopped.status, len(stopped.history)) == ("failed", 1)
    assert stopped.model.w.item() == pytest.approx(104 / 6)
    run = scalar_run(three_sites(), resume=True, **options)
    assert run.model.w.item() == pytest.approx(104 / 3 * 0.875)


@pytest.mark.slow
def test_a_site_that_is_silent_from_the_start_can_join_later(monkeypatch):
    lift_deadlines(monkeypatch)
    greeted = Scripted(swallow=lambda request: kind_of(request) == "hello")
    run = scalar_run(three_sites(greeted), schedule=Sync(quorum=1, deadline=2))
    assert run.history[0]["clients"] == 3


@pytest.mark.slow
def test_a_hung_local_worker_is_replaced():
    hanging = Training(loop=lambda *_: time.sleep(3600))
    with Federation([Site("a", constant(1, 4), workers=1)]) as federation:
        with pytest.raises(FedspanError, match="did not answer"):
            federation.train(Scalar(), rounds=1, training=hanging, schedule=Sync(deadline=1))
        run = federation.train(Scalar(), rounds=1, training=Training(lr=1), objective=half_square)
    assert run.model.w.item() == 1


def damage(text):
    return ("B" if text[0] == "A" else "A") + text[1:]


@pytest.mark.parametrize(
    "harm", [damage, lambda text: text[:-400], None], ids=["altered", "cut", "dropped"]
)
@pytest.mark.parametrize("values", [1_000, 1_000_000], ids=["inline", "chunked"])
@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.slow
def test_a_damaged_chunk_is_sent_again(direction, values, harm):
    strikes = once(lambda pieces: pieces and len(pieces[-1][-1]) > 5000)

    def spoil(pieces):
        pieces.sort(key=lambda piece: len(piece[-1]))
        if strikes(pieces):
            piece = pieces.pop()
            pieces += [[*piece[:-1], harm(piece[-1])]] if harm else []

    def script(request, run):
        if direction == "down" and kind_of(request) != "survey":
            spoil(request.get("inbound", {}).get("pieces", []))
        answer = run(request)
        if direction == "up":
            spoil(answer.get("outbound", answer).get("pieces", []))
        return answer

    def scramble(model, *_):
        model.ballast.mul_(2_654_435_761)

    model = Scalar()
    model.register_buffer("ballast", torch.randint(-(2**62), 2**62, (values,)))
    training = Training(loop=scramble)
    run = train([site("a", constant(1, 4), executor=Scripted(script))], model, training=training)
    assert torch.equal(run.model.ballast, model.ballast * 2_654_435_761)
    assert [event["kind"] for event in run.events] == ["retry"]


def purging(workspace):
    return lambda record: shutil.rmtree(workspace) if record["round"] == 1 else None


@pytest.mark.parametrize("make_site", [site, pytest.param(Site, marks=pytest.mark.slow)])
def test_a_purged_workspace_is_filled_again(make_site, tmp_path):
    sites = [make_site("a", constant(1, 4), workspace=tmp_path / "w")]
    run = scalar_run(sites, rounds=3, training=Training(lr=0.5), on_round=purging(tmp_path / "w"))
    assert run.model.w.item() == 0.875


def test_purged_client_state_is_never_silently_reset(tmp_path):
    sites = [site("a", constant(1, 4), workspace=tmp_path / "w")]
    with pytest.raises(FedspanError, match="site 'a': its client state is gone"):
        scalar_run(sites, rounds=2, algorithm=Counting(), on_round=purging(tmp_path / "w"))


def drop_the_link(request, run, monkeypatch):
    raise ConnectionError("the link is down")


def refuse_to_unlink(request, run, monkeypatch):
    """As a folder without the right to write does, which would not stop root."""
    unlink, clearing = os.unlink, threading.current_thread()

    def refusing(*arguments, **options):
        if threading.current_thread() is clearing:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        unlink(*arguments, **options)

    monkeypatch.setattr(os, "unlink", refusing)
    return run(request)


@pytest.mark.parametrize("fault", [drop_the_link, refuse_to_unlink])
def test_a_workspace_that_a_run_could_not_free_is_named(fault, tmp_path, caplog, monkeypatch):
    def script(request, run):
        return fault(request, run, monkeypatch) if kind_of(request) == "clear" else run(request)

    sites = [
        site("near", constant(1, 4), workspace=tmp_path / "near"),
        site("far", constant(3, 4), workspace=tmp_path / "far", executor=Scripted(script)),
    ]
    run = scalar_run(sites)
    assert (run.status, run.model.w.item()) == ("finished", 2)
    assert "files remain at site 'far'. Free them later with `fedspan clean" in caplog.text
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("*/*/blobs")] == ["far"]


@pytest.mark.parametrize(
    ("full", "message"), [("w", "site 'a': the disk is full"), ("out", "disk of .*out is full")]
)
def test_a_full_disk_is_named_and_the_run_resumes(full, message, tmp_path, monkeypatch):
    real, filled = os.open, []

    def open_full(name, flags, *arguments, **options):
        if (
            flags & os.O_WRONLY
            and (path := Path(name)).is_relative_to(tmp_path / full)
            and (filled or "0000002" in path.name)
        ):
            filled.append(path)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(name, flags, *arguments, **options)

    sites = [site("a", constant(1, 4), workspace=tmp_path / "w")]
    options = {"rounds": 3, "out": "out", "algorithm": Counting()}
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_full)
        with pytest.raises(FedspanError, match=message):
            scalar_run(sites, **options)
    assert [r["turns"] for r in scalar_run(sites, resume=True, **options).history] == [1, 2, 3]


class Cramped(nn.Sequential):
    room = 10

    def forward(self, inputs):
        if self.training and len(inputs) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(inputs)


def test_out_of_memory_is_retried_at_the_same_effective_batch(caplog):
    sites = [site("a", blobs(75))]
    run = train(sites, Cramped(*small_net()), rounds=2, training=Training(lr=0.1))
    roomy = train(sites, small_net(), rounds=2, training=Training(lr=0.1))
    torch.testing.assert_close(run.model.state_dict(), roomy.model.state_dict())
    assert run.history[1]["train_loss"] == pytest.approx(roomy.history[1]["train_loss"])
    assert caplog.text.count("each batch of 32 is accumulated in 4 micro-batches") == 1


def test_out_of_memory_at_any_batch_size_says_what_to_do():
    model = Cramped(*small_net())
    model.room = 0
    with pytest.raises(FedspanError, match=r"out of memory\. Lower batch_size"):
        train([site("a", blobs(75))], model)


def slowly(seconds):
    def loss(output, target):
        spend(seconds)
        return half_square(output, target)

    return loss


@pytest.mark.slow
def test_a_time_budget_lets_fast_and_slow_sites_finish_together(monkeypatch):
    stop_the_sites_clocks(monkeypatch)

    def loss(output, target):
        spend(target[0].item())
        return half_square(output, target)

    sites = [site("fast", constant(0.005, 4)), site("slow", constant(0.1, 4))]
    fast, slow = train(sites, Scalar(), objective=loss, training=Training(seconds=0.6)).site_history
    assert [fast["steps"], slow["steps"]] == pytest.approx([0.6 / 0.005, 0.6 / 0.1], abs=1)
    assert [fast["seconds_training"], slow["seconds_training"]] == pytest.approx([0.6] * 2, abs=0.1)


def test_a_task_near_its_walltime_returns_what_it_has_done(monkeypatch):
    stop_the_sites_clocks(monkeypatch)
    monkeypatch.setenv("FEDSPAN_JOB_END", "8")
    training = Training(lr=0.01, batch_size=1)
    run = train([site("a", constant(1, 600))], Scalar(), objective=slowly(0.1), training=training)
    steps = run.history[0]["steps"]
    assert steps == pytest.approx(40, abs=1)  # half of the time is left for the reply
    assert run.model.w.item() == pytest.approx(1 - 0.99**steps, rel=1e-4)
    assert run.history[0]["samples"] == steps
    assert "about to end" in run.events[0]["message"]


@pytest.mark.parametrize("round", [1, 2])
@pytest.mark.slow
def test_a_task_sent_ahead_waits_for_the_retry_of_the_one_before(round, monkeypatch):
    monkeypatch.setattr(caller, "FIRST_RETRY_SECONDS", 0.3)
    strikes = once(lambda request: is_training(request, round))

    def script(request, run):
        if strikes(request):  # a worker that took the task, and died
            run({**request, "op": "probe", "lock": f"{request['task']['id']}.0"})
            raise ConnectionError("worker lost")
        return run(request)

    options = {"rounds": 4, "algorithm": LOSP(), "training": Training(lr=0.1, steps=2)}
    run = scalar_run(three_sites(Scripted(script)), **options)
    assert [record["clients"] for record in run.history] == [3] * 4
    assert_same_bits(run.model, scalar_run(three_sites(), **options).model)
