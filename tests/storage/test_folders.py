"""What people do to run folders: copy, move, edit and delete them, and read them during a run."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from orchestrator import FedspanError, Run, Training
from orchestrator.algorithms import FedAvg
from orchestrator.session.cleaning import clean_sites
from orchestrator.storage import weights
from orchestrator.storage.files import read_checkpoint, read_info
from tests.faults import Scripted
from tests.helpers import site, train
from tests.storage.test_stored import STORED, scaffold_with_int8
from tests.training.toys import Counting, Scalar, constant, half_square

pytestmark = pytest.mark.thorough


def halving(out, rounds, algorithm=FedAvg, executor=None, **options):
    """Under FedAvg, each round halves the way from 0 to 8: 4, 6, 7, 7.5."""
    one = site("a", constant(8, 2), workspace="w", executor=executor or Scripted())
    options = {"objective": half_square, "training": Training(lr=0.5), "resume": True, **options}
    return train([one], Scalar(), rounds=rounds, out=out, algorithm=algorithm(), **options)


@pytest.mark.slow
def test_a_copy_that_needs_client_state_is_refused_while_its_original_exists(tmp_path):
    halving("run", 1, Counting)
    shutil.copytree("run", "copy")
    with pytest.raises(FedspanError, match=f"is a copy of {tmp_path / 'run'}"):
        halving("copy", 4, Counting)
    with pytest.raises(FedspanError, match="Clean that one"):
        list(clean_sites(tmp_path / "copy", 5))
    assert halving("run", 2, Counting).history[-1]["turns"] == 2
    shutil.rmtree("run")
    assert halving("copy", 3, Counting).history[-1]["turns"] == 3


def test_a_copy_without_client_state_becomes_a_run_of_its_own():
    halving("run", 1)
    shutil.copytree("run", "copy")
    assert halving("copy", 4).model.w.item() == 7.5
    assert halving("run", 2).model.w.item() == 6
    assert read_info(Path("run"))["id"] != read_info(Path("copy"))["id"]


def test_a_moved_or_linked_folder_resumes_even_if_another_run_takes_its_place():
    halving("run", 1, Counting)
    Path("run").rename("moved")
    halving("run", 1, Counting)
    assert halving("moved", 2, Counting).history[-1]["turns"] == 2
    Path("link").symlink_to("moved")
    assert halving("link", 3, Counting).history[-1]["turns"] == 3


@pytest.mark.parametrize("resume", [True, False])
def test_a_run_that_lost_its_history_is_refused_first_and_keeps_its_model(resume):
    halving("run", 2)
    Path("run/history.jsonl").unlink()
    executor = Scripted()
    with pytest.raises(FedspanError, match=r"history\.jsonl is gone" if resume else "overwritten"):
        halving("run", 4, executor=executor, resume=resume)
    assert not executor.requests
    assert Run.load("run", Scalar).model.w.item() == 6


NEEDED = {
    "run.json": "id status settings facts schema model objective aliases whole personal sites",
    "checkpoint.json": "round lineage model frozen residual best groups on_disk pointers schedule",
    "history.jsonl": "round train_loss seconds bytes_up sites events",
    "clients.json": "client site",
}


@pytest.mark.parametrize("file", NEEDED)
def test_a_key_that_is_missing_or_of_the_wrong_type_is_named(file):
    halving("run", 1)
    path = Path("run", file)
    whole = path.read_text()
    for key in NEEDED[file].split():
        for change in (dict.pop, lambda holder, key: holder.update({key: [[]]})):
            value = json.loads(whole)
            change(value[0] if isinstance(value, list) else value, key)
            path.write_text(json.dumps(value))
            for use in (lambda: halving("run", 2), lambda: Run.load("run", Scalar)):
                with pytest.raises(FedspanError, match=rf"{file} is damaged: (0\.)?{key}"):
                    use()
    path.write_text(whole)
    assert halving("run", 2).model.w.item() == 6


@pytest.mark.parametrize("after_round", [1, 2])
def test_a_folder_that_is_deleted_during_its_run_is_named(after_round):
    def delete(record):
        if record["round"] == after_round:
            shutil.rmtree("run")

    with pytest.raises(FedspanError, match="run was deleted or moved"):
        halving("run", 2, on_round=delete)


def test_a_reader_that_a_round_overtakes_gets_the_newer_model_whole(monkeypatch):
    halving("run", 1)
    overtaken = [read_checkpoint(Path("run"))]
    halving("run", 2)
    monkeypatch.setattr(
        weights, "read_checkpoint", lambda f: overtaken.pop() if overtaken else read_checkpoint(f)
    )
    read = weights.read_weights(Path("run"), ended=False)
    halving("run", 3)
    assert read["w"].item() == 6


def test_a_folder_of_format_1_becomes_format_3_when_it_is_resumed(tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "old")
    (folder / "workspace").chmod(0o700)
    run = folder / "run"
    assert len(Run.load(run).history) == 2
    before = read_info(run)
    assert before["format"] == 1
    assert len(scaffold_with_int8(folder, 3).history) == 3
    assert (read_info(run)["format"], read_info(run)["id"]) == (3, before["id"])
    with safe_open(run / "model.safetensors", "numpy") as file:
        assert "crc32" in file.metadata()
