"""Whichever stored file is damaged, it is sent again, made again or named. It is never used."""

import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from endpoint_functions import bootstrap
from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.wire import checksums
from endpoint_functions.wire.tensors import TensorFile, write_tensors
from orchestrator import FedspanError, Site, Training
from orchestrator.algorithms import Ditto
from orchestrator.storage.files import read_checkpoint, read_info
from orchestrator.storage.weights import read_personal_weights, read_weights
from tests.faults import Scripted, is_training, kind_of, once
from tests.helpers import site, train
from tests.training.toys import Counting, Scalar, constant, half_square

pytestmark = pytest.mark.thorough

TENSORS = {"n": torch.tensor([3], dtype=torch.uint8), "w": torch.tensor([1.5, -2.0])}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 0x01
    path.write_bytes(content)


def empty(path):
    path.write_bytes(b"")


def rot(path):
    """As a disk does it, leaving the file's time as it was."""
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def halving(rounds, executor=None, clients=1, **options):
    """Each round halves the way from 0 to 8: 4, 6, 7."""
    data = [constant(8, 2)] * clients
    one = site("a", data, workspace="w", executor=executor or Scripted(), workers=clients)
    options |= {"objective": half_square, "training": Training(lr=0.5), "out": "run"}
    return train([one], Scalar(), rounds=rounds, resume=True, **options)


def at_the_site(pattern):
    (path,) = Path("w").glob(f"run-*/{pattern}")
    return path


def in_the_checkpoint(key):
    return Path("run/checkpoint", read_checkpoint(Path("run"))[key])


def test_the_checksum_is_as_documented_and_the_file_stays_plain_safetensors():
    write_tensors(path := Path("file"), TENSORS)
    assert load_file(path)["w"].tolist() == [1.5, -2.0]
    header = path.read_bytes()[8:-9]
    claimed = json.loads(header)["__metadata__"]["crc32"]
    sums = struct.pack("<II", zlib.crc32(b"\3"), zlib.crc32(struct.pack("<ff", 1.5, -2)))
    assert int(claimed, 16) == zlib.crc32(header.replace(claimed.encode(), b"0" * 8) + sums)


def test_no_flipped_bit_changes_what_is_read():
    write_tensors(path := Path("file"), TENSORS)
    whole = path.read_bytes()
    key = range(whole.index(b"crc32"), whole.index(b"crc32") + 5)
    for place in range(len(whole)):
        for bit in (1, 2, 32):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                read = dict(TensorFile(path))
            except BadReplyError:
                continue
            assert place in key  # it then looks like a file from before checksums
            torch.testing.assert_close(read, TENSORS, rtol=0, atol=0)


def test_a_file_without_a_checksum_opens():
    save_file(TENSORS, "file")
    assert TensorFile(Path("file"))["w"].tolist() == [1.5, -2.0]


@pytest.mark.parametrize("harm", [flip, empty, rot])
def test_a_file_that_is_damaged_after_it_was_opened_is_refused(harm, monkeypatch):
    write_tensors(path := Path("file"), TENSORS)
    os.utime(path, (1, 1))
    opened = TensorFile(path)
    harm(path)
    if harm is rot:
        monkeypatch.setattr(checksums, "TRUST_SECONDS", 0)
    with pytest.raises(BadReplyError):
        opened["w"]


def test_another_process_vouches_only_for_a_file_as_it_saw_it():
    write_tensors(path := Path("file"), TENSORS)
    verdicts = json.loads(json.dumps(checksums.verdicts([path])))
    checksums.forget()
    assert not checksums.is_trusted(path)
    checksums.adopt(verdicts)
    assert checksums.is_trusted(path)
    flip(path)
    os.utime(path, (1, 1))
    with pytest.raises(BadReplyError):
        TensorFile(path, trusting=True)


@pytest.mark.slow
def test_a_local_worker_refuses_the_damaged_file_that_it_shares_with_the_checkpoint():
    def spoil(record):
        flip(in_the_checkpoint("model"))

    options = {"objective": half_square, "out": "run", "on_round": spoil}
    with pytest.raises(FedspanError, match=r"run/checkpoint/0000001-\w+ is damaged"):
        train([Site("a", constant(8, 2), workers=1)], Scalar(), rounds=2, **options)
    assert read_checkpoint(Path("run"))["round"] == 1


def test_a_site_verifies_a_model_once_however_often_it_reads_it(monkeypatch):
    verified, verify = [], TensorFile._verify
    monkeypatch.setattr(TensorFile, "_verify", lambda f: (verified.append(f.path), verify(f)))
    halving(3)
    at_site = [path for path in verified if path.parent.name == "blobs"]
    assert at_site and len(at_site) == len(set(at_site))
    assert not [path for path in verified if path.parent.name == "checkpoint"]


@pytest.mark.parametrize("harm", [flip, empty])
@pytest.mark.parametrize("blob", ["model", "frozen", "site", "site_code", "job", "job_code"])
def test_a_damaged_blob_at_a_site_is_sent_again(blob, harm):
    strikes = once(lambda request: is_training(request, 2))

    def script(request, run):
        if not strikes(request):
            return run(request)
        run({**request, "op": "carry", "step": "receive"})
        task = request["task"]
        if blob == "model":
            run(request)  # this derives it from a patch
            at_the_site(f"tasks/{task['id']}.reply").unlink()
        harm(at_the_site(f"blobs/{(task['groups'] | task['setup'])[blob]}"))
        task["launch"] = "another"  # as a new worker would, it opens everything again
        return run(request | {"inbound": {"carrier": "chunks"}, "derive": []})

    run = halving(3, Scripted(script))
    assert run.model.w.item() == 7
    assert [(event["round"], event["kind"]) for event in run.events] == [(2, "retry")]


@pytest.mark.parametrize("damaged", [0, 1], ids=["base", "patch"])
def test_a_patch_that_cannot_be_applied_gives_way_to_the_whole_model(damaged):
    strikes = once(lambda request: is_training(request, 2))

    def script(request, run):
        if strikes(request):
            run({**request, "op": "carry", "step": "receive"})
            flip(at_the_site(f"blobs/{request['derive'][0][damaged]}"))
        return run(request)

    model = Scalar()
    model.register_buffer("ballast", torch.zeros(1000))  # so that a patch is the smaller
    one = site("a", constant(8, 2), workspace="w", executor=Scripted(script))
    options = {"objective": half_square, "training": Training(lr=0.5), "evaluate_every": None}
    run = train([one], model, rounds=3, **options)
    assert (run.model.w.item(), [event["kind"] for event in run.events]) == (7, ["retry"])


def change_the_loss(path):
    path.write_text(path.read_text().replace('"loss": 32.0', '"loss": 33.0'))


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("blobs/*.0.model", flip),
        ("blobs/*.0.model", empty),
        ("tasks/0000001-*.reply", change_the_loss),
        ("tasks/0000001-*.reply", lambda path: path.write_text("{}")),
        ("states/0/*", flip),
        ("workspace.json", empty),
    ],
)
def test_a_kept_reply_that_is_damaged_is_made_again(pattern, harm):
    strikes = once(is_training)

    def script(request, run):
        if strikes(request):
            run(request)
            harm(at_the_site(pattern))
        return run(request)

    run = halving(2, Scripted(script), algorithm=Counting())
    assert [record["turns"] for record in run.history] == [1, 2]
    assert (run.history[0]["train_loss"], run.events) == (32, [])


def test_a_damaged_share_is_worked_again():
    strikes = once(lambda request: is_training(request) and request["share"] == 1)

    def script(request, run):
        if strikes(request):
            flip(at_the_site("blobs/*.part0.model"))
        return run(request)

    run = halving(1, Scripted(script), clients=2)
    assert (run.model.w.item(), [event["kind"] for event in run.events]) == (4, ["retry"])


@pytest.mark.parametrize("harm", [rot, empty])
def test_damaged_client_state_is_named(harm):
    halving(1, algorithm=Counting())
    harm(path := at_the_site("states/0/*"))
    with pytest.raises(FedspanError, match=rf"client state \S*{path} is damaged"):
        halving(2, algorithm=Counting())


def test_a_run_that_has_ended_leaves_one_version_of_each_state_and_goes_on_from_it():
    options = {"algorithm": Counting(), "clients": 2, "compression": "int8"}
    halving(3, **options)
    assert len(list(Path("w").glob("run-*/states/*/*"))) == 3  # and the site's residual
    resumed = halving(4, **options).model.w.item()
    shutil.rmtree("run")
    assert resumed == halving(4, **options).model.w.item()


def test_client_state_is_synced_before_its_reply_leaves(monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    unsynced = []

    def script(request, run):
        answer = run(request)
        if is_training(request):
            state = at_the_site("states/0/*")
            unsynced.append(
                [p for p in (state, *state.parents[:3]) if p.stat().st_ino not in synced]
            )
        return answer

    halving(1, Scripted(script), algorithm=Counting())
    assert unsynced == [[]]


@pytest.mark.parametrize("harm", [rot, empty, Path.unlink])
def test_any_damaged_file_of_a_checkpoint_is_named_before_a_site_is_called(harm):
    halving(1, algorithm=Counting())
    files = list(Path("run/checkpoint").iterdir())
    assert len(files) == 3
    for path in files:
        whole, executor = path.read_bytes(), Scripted()
        harm(path)
        with pytest.raises(FedspanError, match=f"{path} is (damaged|gone)"):
            halving(2, executor, algorithm=Counting())
        assert not executor.requests
        path.write_bytes(whole)
    assert halving(2, algorithm=Counting()).history[1]["turns"] == 2


def test_a_checkpoint_that_is_damaged_during_a_run_is_not_exported():
    halving(1)

    def spoil(record):
        flip(path := in_the_checkpoint("model"))
        os.utime(path, (1, 1))

    with pytest.raises(FedspanError, match=r"run/checkpoint/0000002-\w+ is damaged"):
        halving(3, on_round=spoil)
    assert load_file("run/model.safetensors")["w"].item() == 4
    assert read_info(Path("run"))["status"] == "failed"


def test_damaged_exported_models_are_named_and_a_resume_writes_them_again():
    halving(1, algorithm=Ditto())
    for name, read in {
        "model.safetensors": lambda: read_weights(Path("run"), ended=True),
        "models/0.safetensors": lambda: read_personal_weights(Path("run"), 0),
    }.items():
        rot(Path("run", name))
        with pytest.raises(FedspanError, match=f"{name} is damaged.*resume"):
            read()
        halving(1, algorithm=Ditto())
        assert read()["w"].item() == 4


def test_a_sites_damaged_copy_of_fedspan_is_asked_for_again(tmp_path, monkeypatch):
    executor = Scripted()
    halving(1, executor)
    hello = next(request for request in executor.requests if kind_of(request) == "hello")
    cached = tmp_path / "w/source" / hello["package"] / "endpoint_functions"
    shutil.copytree(Path(bootstrap.__file__).parent, cached)
    empty(cached / "entry.py")
    monkeypatch.setattr(bootstrap, "_is_loaded", lambda wanted: False)
    monkeypatch.setattr(bootstrap, "_is_installed", lambda wanted: False)
    assert bootstrap.run(hello) == {"need": "source"}
    assert not cached.exists()
