"""What needs no server: the arguments, the frames and the supervisor's files."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from endpoint_functions.common.errors import BadReplyError
from endpoint_functions.transfer.supervisor import BrokenLinkError, Kind, Link, _inside, _write
from orchestrator import Federation, FedspanError, Site
from orchestrator.algorithms import Pooled
from orchestrator.transport.ssh.connection import json_of
from orchestrator.transport.ssh.login import Login
from tests.helpers import blobs


@pytest.mark.parametrize(
    "ssh", ["lab", "me@lab.example", "a.b@uni.example@lab", "ssh://me@lab:22", "ssh://[::1]:22"]
)
def test_a_destination_is_one_argument_that_is_no_option(ssh):
    assert Login(ssh, "python3").command(1)[-3:-1] == ["--", ssh]
    assert repr(Site("a", "digits", ssh=ssh)) == f"<Site 'a': 1 client on ssh {ssh}>"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"ssh": ssh}, "ssh takes one destination")
            for ssh in ("", "-v", "me@-v", "ssh://-v", "lab -p 22", "a;b", "`a`", "$a", "a\n", 7)
        ),
        ({"ssh": "me@lab:2222"}, "'ssh://me@lab:2222'"),
        ({"ssh": "lab", "python": " "}, "python is a command on one line"),
        ({"python": "python3"}, "Add ssh="),
        ({"ssh": "lab", "executor": ThreadPoolExecutor(1)}, "both ssh and an executor"),
        ({"ssh": "lab", "data": blobs(5)}, "carry its samples to lab"),
    ],
)
def test_a_mistake_is_refused_before_any_login(options, message):
    with pytest.raises(FedspanError, match=message):
        Site("a", **{"data": "digits", **options})


def test_data_is_not_pooled_and_a_missing_client_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with Federation([Site("a", "digits", ssh="lab")]) as federation:
        with pytest.raises(FedspanError, match="another machine, whose data never travels"):
            federation.train("mlp", rounds=1, algorithm=Pooled())
        with pytest.raises(FedspanError, match="Install OpenSSH's client"):
            federation.train("mlp", rounds=1)


def frames_in(content, tmp_path):
    (tmp_path / "stream").write_bytes(content)
    with (tmp_path / "stream").open("rb") as file:
        return list(Link(file.fileno(), -1).frames())


def test_a_frame_counts_only_when_it_is_whole(tmp_path):
    with (tmp_path / "sent").open("wb") as file:
        link = Link(file.fileno(), file.fileno())
        link.send(Kind.BEAT, 0)
        link.send(Kind.DONE, 7, {"a": "\n"}, content := bytes(range(256)))
        link.close()
        link.keep_sending()
    sent = (tmp_path / "sent").read_bytes()
    assert frames_in(sent, tmp_path) == [(Kind.DONE, 7, b'{"a": "\\n"}\n', content)]
    assert not any(frames_in(sent[:end], tmp_path) for end in range(len(sent)))
    for place in (0, 100):
        with pytest.raises(BrokenLinkError, match="something else there writes"):
            frames_in(sent[:place] + b"You have mail." + sent[place:], tmp_path)


def test_sizes_and_nesting_are_refused_unread(tmp_path):
    with pytest.raises(BrokenLinkError, match="4,000,000,000 bytes at once"):
        frames_in(struct.pack("!3sBQI", b"\xfeds", Kind.DONE, 1, 4_000_000_000), tmp_path)
    for content in (b"[" * 100_000, b"\x80\x04K\x01."):
        with pytest.raises(BadReplyError, match="not JSON"):
            json_of(content)


def test_a_piece_that_comes_twice_does_not_spoil_its_blob(tmp_path):
    blob = tmp_path / "run/blobs/a"
    for offset, piece in ((2, b"cd"), (0, b"ab"), (2, b"cd"), (4, b"e"), (4, b"e")):
        about = {"draft": "run/incoming/a.1", "offset": offset, "last": offset == 4}
        _write(tmp_path, blob, about, piece)
        assert blob.exists() == about["last"]
    assert blob.read_bytes() == b"abcde"
    assert not list((tmp_path / "run/incoming").iterdir())
    for path in ("../a", "/a"):
        with pytest.raises(ValueError, match="not in the workspace"):
            _inside(tmp_path, path)
