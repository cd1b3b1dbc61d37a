import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from orchestrator import Federation, FedspanError, Run, Training
from orchestrator.algorithms import LOSP, CoBo, FedProx
from orchestrator.schedules import Buffered, Sync
from orchestrator.storage.files import FORMAT
from tests.faults import Scripted, is_training, kind_of
from tests.helpers import assert_same_bits, blobs, site, small_net, train
from tests.services.machine import wait_for
from tests.storage.kills import kill_and_resume
from tests.training.toys import Counting, Scalar, constant, half_square


def sites(count=30):
    return [
        site("a", [blobs(count, 1), blobs(21, 2)], workspace="w"),
        site("b", blobs(40, 3), workspace="w"),
    ]


def job(rounds, where=None, model=small_net, **options):
    options.setdefault("algorithm", Counting())
    return train(where or sites(), model, rounds=rounds, **options)


@pytest.mark.slow
def test_kills_at_seeded_moments_lose_no_bit(tmp_path):
    assert len(kill_and_resume(tmp_path, 5)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "int4"])
def test_adding_rounds_equals_the_unbroken_run(compression):
    options = {"schedule": Sync(0.7), "compression": compression}
    job(2, out="out", **options)
    resumed, whole = job(5, out="out", resume=True, **options), job(5, **options)
    assert_same_bits(resumed.model, whole.model)
    assert [r["turns"] for r in resumed.history] == [r["turns"] for r in whole.history]
    assert_same_bits(job(5, out="out", resume=True, **options).model, whole.model)


def test_a_buffered_run_resumes_with_its_client_state():
    one = [site("a", blobs(9), workspace="w")]
    job(2, one, out="out", schedule=Buffered(1))
    run = job(4, one, out="out", schedule=Buffered(1), resume=True)
    assert [record["turns"] for record in run.history] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"training": Training(lr=0.5)}, "training.lr was 0.01 and is now 0.5"),
        (lambda: {"seed": 1}, "seed was 0 and is now 1"),
        (lambda: {"schedule": Sync(0.5)}, "schedule.fraction was 1.0 and is now 0.5"),
        (lambda: {"schedule": Buffered(2)}, r": schedule was Sync and is now Buffered\. Put"),
        (lambda: {"model": small_net(batch_norm=True)}, "model was"),
        (lambda: {"where": sites()[:1]}, "sites was"),
        (lambda: {"where": sites(count=31)}, "site 'a': samples was 51"),
    ],
)
def test_changed_settings_are_named_and_refused(change, named):
    first = job(1, out="out")
    with pytest.raises(FedspanError, match=named):
        job(2, out="out", resume=True, **change())
    assert_same_bits(Run.load("out", small_net).model, first.model)
    assert len(job(2, out="out", resume=True).history) == 2


class Interrupt:
    """A script that presses Ctrl-C after some work, and keeps the answer until that has landed."""

    def __init__(self, is_the_moment):
        self.is_the_moment, self.landed = is_the_moment, threading.Event()

    def __call__(self, request, run):
        answer = run(request)
        if self.is_the_moment(request):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.landed.wait(120)
        return answer


def test_work_finished_while_the_orchestrator_was_down_is_not_done_again(tmp_path):
    def loop(model, batches, optimizer):
        with (tmp_path / "calls").open("a") as file:
            file.write(".")
        model.w.data += 1

    interrupting = Interrupt(lambda request: is_training(request, 2))
    options = {"rounds": 3, "out": "out", "training": Training(loop=loop)}
    with pytest.raises(KeyboardInterrupt, match=str(tmp_path / "out")):
        train([site("a", constant(1, 2), executor=Scripted(interrupting))], Scalar(), **options)
    interrupting.landed.set()
    assert Run.load("out", Scalar).model.w.item() == 1
    run = train([site("a", constant(1, 2))], Scalar(), resume=True, **options)
    assert (run.model.w.item(), (tmp_path / "calls").read_text()) == (3, "...")


def test_a_site_that_failed_is_tried_afresh_after_a_resume(tmp_path):
    def loop(model, batches, optimizer):
        model.w.data += float((tmp_path / "mended").read_text())

    options = {"out": "out", "training": Training(loop=loop), "resume": True}
    with pytest.raises(FedspanError, match="FileNotFoundError"):
        train([site("a", constant(1, 2))], Scalar(), **options)
    (tmp_path / "mended").write_text("2")
    assert train([site("a", constant(1, 2))], Scalar(), **options).model.w.item() == 2


@pytest.mark.slow
def test_ctrl_c_ends_a_script_without_waiting_for_its_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, pathlib, time\n"
        "from orchestrator import *\n"
        "def loop(*_):\n"
        "    pathlib.Path('draft').write_text(str(os.getpid()))\n"
        "    os.rename('draft', 'worker')\n"
        "    time.sleep(600)\n"
        "federation = Federation([Site('a', 'digits')])\n"
        "federation.train('mlp', rounds=1, training=Training(loop=loop), out='out')\n"
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as script:
        wait_for(lambda: Path("worker").exists() or script.poll() is not None, "the worker", 200)
        script.send_signal(signal.SIGINT)
        _, errors = script.communicate(timeout=120)
    assert f"No round had ended in {tmp_path / 'out'}" in errors
    status = Path(f"/proc/{(tmp_path / 'worker').read_text()}/status")
    assert not status.exists() or "zombie" in status.read_text()


def test_patience_stops_on_a_plateau_and_keeps_the_best_model():
    # Training pulls w through 4, 6, 7, 7.5..., and the held-out target is 6.
    one = [site("a", (constant(8, 2), constant(6, 2)))]
    run = train(
        one, Scalar(), rounds=20, objective=half_square, training=Training(lr=0.5), patience=2
    )
    assert (run.status, len(run.history), run.model.w.item()) == ("stopped", 4, 6)
    assert Run.load(run.folder, Scalar).model.w.item() == 6


def test_on_round_stops_the_run_only_with_true():
    executor = Scripted()
    run = job(
        9, [site("a", blobs(9), executor=executor)], on_round=lambda r: r["round"] == 2 or "logged"
    )
    assert (run.status, len(run.history), executor.count("train")) == ("stopped", 2, 2)


def test_results_are_never_overwritten(tmp_path):
    job(2, out="out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file()}
    with pytest.raises(FedspanError, match=r"already holds results.*resume=True"):
        job(1, out="out")
    with pytest.raises(FedspanError, match="already has 2 rounds"):
        job(1, out="out", resume=True)
    assert before == {path: path.read_bytes() for path in before}
    (tmp_path / "model.safetensors").write_text("someone else's")
    with pytest.raises(FedspanError, match="already holds results"):
        job(1, out=".", resume=True)


def test_a_start_that_failed_does_not_block_its_folder():
    with pytest.raises(FedspanError):
        job(1, [site("a", "/no/such/folder")], out="out")
    assert job(1, out="out").status == "finished"


def test_a_background_run_holds_its_folder_until_it_is_stopped():
    stuck = [site("a", blobs(9), executor=Scripted(swallow=lambda r: is_training(r, 3)))]
    with Federation(stuck) as federation:
        handle = federation.start(small_net, rounds=4, out="out")
        while len(handle.history) < 2:
            with pytest.raises(TimeoutError):
                handle.wait(0.05)
        with pytest.raises(FedspanError, match="another run is writing"):
            federation.train(small_net, rounds=4, out="out", resume=True)
        run = handle.stop()
    assert (run.status, len(run.history), handle.done()) == ("stopped", 2, True)
    assert (
        len(train([site("a", blobs(9))], small_net, rounds=4, out="out", resume=True).history) == 4
    )


def test_a_half_written_round_is_left_out(tmp_path):
    job(2, out="out")
    with (tmp_path / "out/history.jsonl").open("a") as file:
        file.write('{"round": 3, "clie')
    assert len(Run.load("out").history) == 2
    assert [record["round"] for record in job(3, out="out", resume=True).history] == [1, 2, 3]


def test_a_newer_format_is_refused(tmp_path):
    job(1, out="out")
    info = json.loads((tmp_path / "out/run.json").read_text())
    (tmp_path / "out/run.json").write_text(json.dumps({**info, "format": FORMAT + 1}))
    with pytest.raises(FedspanError, match="Upgrade fedspan"):
        Run.load("out")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "int8"},
        {"schedule": Buffered(2)},
        {"schedule": Sync(0.3, extra=2)},
        {"algorithm": CoBo()},
        {"algorithm": LOSP()},
    ],
    ids=["lossless", "int8", "buffered", "over-selection", "cobo", "losp"],
)
@pytest.mark.slow
def test_folders_do_not_grow_with_the_rounds(options, tmp_path):
    counts = []

    def count(record):
        counts.append(sum(len(files) for _, _, files in os.walk(tmp_path)))

    job(24, out="out", on_round=count, **options)
    assert max(counts[18:]) <= max(counts[4:10]) + 12
    index = (tmp_path / "out/checkpoint.json").read_text()
    assert all(f'"{path.name}"' in index for path in (tmp_path / "out/checkpoint").iterdir())


@pytest.mark.slow
def test_a_round_that_is_done_again_with_other_bits_replaces_the_model_that_sites_hold(tmp_path):
    def loop(model, batches, optimizer):
        model.w.data += float((tmp_path / "step").read_text())

    # The site then holds a model that no checkpoint has.
    interrupting = Interrupt(lambda request: kind_of(request) == "evaluate")

    def where(script=None):
        data = constant(0, 2), constant(0, 2)
        return [
            site("purged", data, workspace="purged"),
            site("kept", data, workspace="kept", executor=Scripted(script)),
        ]

    options = {"rounds": 2, "out": "out", "training": Training(loop=loop), "objective": half_square}
    (tmp_path / "step").write_text("1")
    with pytest.raises(KeyboardInterrupt):
        train(where(interrupting), Scalar(), **options)
    interrupting.landed.set()
    shutil.rmtree("purged", ignore_errors=True)
    (tmp_path / "step").write_text("3")
    run = train(where(), Scalar(), resume=True, **options)
    assert run.model.w.item() == (1 + 3) / 2 + 3
    assert [record["test_loss"] for record in run.history] == [2**2 / 2, 5**2 / 2]


@pytest.mark.slow
def test_patience_starts_over_when_a_resumed_run_watches_another_loss():
    def go(rounds, every):
        sites = [site("a", (constant(1, 2), constant(9, 2)))]  # the test loss is far higher
        options = {"objective": half_square, "training": Training(lr=0.5), "patience": 2}
        options |= {"evaluate_every": every, "out": "out", "resume": True}
        return train(sites, Scalar(), rounds=rounds, **options)

    go(2, None)
    run = go(6, 1)
    assert (run.status, run.model.w.item()) == ("finished", 1 - 0.5**6)


@pytest.mark.parametrize("name", ["clients.json", "experiment.json", "history.jsonl"])
def test_a_users_own_files_in_the_folder_are_left_alone(name, tmp_path):
    for each in (name, "paper.draft"):
        (tmp_path / each).write_text("{}")
    with pytest.raises(FedspanError, match="would be overwritten"):
        job(1, out=tmp_path)
    (tmp_path / name).unlink()
    job(1, out=tmp_path)
    assert (tmp_path / "paper.draft").read_text() == "{}"


def test_a_changed_global_or_helper_of_the_users_code_is_refused():
    cell = {"__name__": "__main__"}
    source = "RATE = {}\ndef scale(): return {}\ndef lr(round): return RATE * scale()"

    def go(rounds, *values):
        exec(source.format(*values), cell)
        return job(rounds, training=Training(lr=cell["lr"]), out="out", resume=True)

    go(1, 0.1, 1)
    for values in ((0.2, 1), (0.1, 2)):
        with pytest.raises(FedspanError, match=r"training\.lr was"):
            go(2, *values)
    assert len(go(2, 0.1, 1).history) == 2


def test_an_option_that_a_later_release_adds_is_no_change():
    later = FedProx(0.1)
    later.added, later.learner.renamed = True, True
    job(1, algorithm=FedProx(0.1), out="out")
    with pytest.raises(FedspanError, match=r"algorithm\.mu was 0\.1 and is now 0\.2"):
        job(2, algorithm=FedProx(0.2), out="out", resume=True)
    assert len(job(2, algorithm=later, out="out", resume=True).history) == 2
