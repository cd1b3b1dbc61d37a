"""The submitted function, in real workers that have neither fedspan nor any library."""

import base64
import io
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import endpoint_functions
from endpoint_functions import bootstrap
from orchestrator.shipping import package_source, portable_run

SERVE = """
import json, pickle, sys
for line in sys.stdin:
    function, request = json.loads(line)
    print(json.dumps(pickle.loads(bytes.fromhex(function))(request)), flush=True)
"""
ENTRY = """
from pathlib import Path
from endpoint_functions import version
calls = 0
def handle(request, workspace):
    global calls
    calls += 1
    exec(request.get("do", ""))
    table = (Path(__file__).parent / "table.csv").read_text()
    return {"version": version.NUMBER, "calls": calls, "table": table, "in": str(workspace)}
"""


def release(number):
    """The files, hash and source of a tiny package in the place of fedspan's."""
    texts = {"__init__.py": "", "entry.py": ENTRY, "version.py": f"NUMBER = {number}"}
    files = {f"endpoint_functions/{k}": v.encode() for k, v in {**texts, "table.csv": "1"}.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return files, bootstrap.digest(files), base64.b64encode(buffer.getvalue()).decode()


(FILES, ONE, ONE_SOURCE), (_, TWO, TWO_SOURCE) = release(1), release(2)


@pytest.fixture
def start(tmp_path):
    workers = []

    def start(**environment):
        worker = subprocess.Popen(
            [sys.executable, "-S", "-c", SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env={"HOME": str(tmp_path), **environment},
        )
        workers.append(worker)

        def call(**request):
            line = json.dumps([pickle.dumps(portable_run()).hex(), request])
            print(line, file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        return call

    yield start
    for worker in workers:
        worker.communicate(timeout=30)


def test_the_source_is_asked_for_once_for_all_the_workers_of_a_site(start):
    call = start()
    assert call(package=ONE) == {"need": "source"}
    assert call(package=ONE, source=ONE_SOURCE)["table"] == "1"
    assert call(package=ONE)["calls"] == 2
    assert start()(package=ONE)["calls"] == 1


def test_a_long_lived_worker_follows_the_orchestrators_version(start):
    call = start()
    assert call(package=ONE, source=ONE_SOURCE)["version"] == 1
    assert call(package=TWO) == {"need": "source"}
    assert call(package=TWO, source=TWO_SOURCE)["version"] == 2
    assert call(package=ONE)["version"] == 1


def test_a_worker_whose_workspace_was_purged_asks_again(start, tmp_path):
    call = start()
    call(package=ONE, source=ONE_SOURCE)
    shutil.rmtree(tmp_path / ".fedspan")
    assert call(package=ONE) == {"need": "source"}
    assert call(package=ONE, source=ONE_SOURCE)["table"] == "1"


def test_an_installed_package_serves_only_if_it_is_the_same(start, tmp_path):
    for name, content in FILES.items():
        (tmp_path / "installed" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "installed" / name).write_bytes(content)
    assert start(PYTHONPATH=str(tmp_path / "installed"))(package=ONE)["version"] == 1
    call = start(PYTHONPATH=str(tmp_path / "installed"))
    assert call(package=TWO) == {"need": "source"}
    assert call(package=TWO, source=TWO_SOURCE)["version"] == 2


def test_source_that_does_not_match_its_hash_is_never_kept(start):
    call = start()
    assert "damaged" in call(package=ONE, source=TWO_SOURCE)["error"]["message"]
    assert call(package=ONE) == {"need": "source"}


def test_the_orchestrators_own_process_keeps_its_modules(tmp_path):
    digest, _ = package_source()
    request = {"package": digest, "workspace": str(tmp_path), "op": "hello", "run": "r"}
    assert portable_run()({**request, "device": "cpu"})["device"] == "cpu"
    assert sys.modules["endpoint_functions"] is endpoint_functions
    assert not (tmp_path / "source").exists()


def test_the_zip_holds_the_whole_package_with_its_data_files():
    folder = Path(endpoint_functions.__file__).parent
    on_disk = {p.suffix for p in folder.rglob("*.*") if p.is_file()} - {".pyc"}
    with zipfile.ZipFile(io.BytesIO(package_source()[1])) as archive:
        assert {Path(name).suffix for name in archive.namelist()} == on_disk > {".py", ".typed"}


def test_the_workspace_is_the_requests_then_the_sites_then_the_default(start, tmp_path):
    (tmp_path / "empty").mkdir(mode=0o755)
    registered = start(FEDSPAN_WORKSPACE=str(tmp_path / "registered"))
    used = [
        registered(package=ONE, source=ONE_SOURCE, workspace="~/empty")["in"],
        registered(package=ONE)["in"],
        start()(package=ONE, source=ONE_SOURCE)["in"],
    ]
    assert used == [str(tmp_path / name) for name in ("empty", "registered", ".fedspan/workspace")]
    assert {stat.S_IMODE(Path(folder).stat().st_mode) for folder in used} == {0o700}


def test_a_workspace_that_cannot_serve_is_refused_and_left_as_it_is(start, tmp_path):
    call, open_to_all = start(), tmp_path / "open"
    open_to_all.mkdir()
    (open_to_all / "file").touch()
    open_to_all.chmod(0o777)
    assert "anyone may write" in call(package=ONE, workspace="open")["error"]["message"]
    assert stat.S_IMODE(open_to_all.stat().st_mode) == 0o777
    assert "cannot be made" in call(package=ONE, workspace="open/file/x")["error"]["message"]


@pytest.mark.parametrize("private", ["", "1"])
def test_a_worker_without_torch_says_what_to_install(start, private):
    digest, source = package_source()
    call = start(FEDSPAN_PRIVATE_ERRORS=private)
    error = call(package=digest, source=base64.b64encode(source).decode())["error"]
    assert f"{sys.executable} -m pip install torch numpy" in error["message"]
    assert "has no torch" in error["message"]
    assert error["ours"]


def test_any_failure_is_an_answer_and_the_worker_lives_on(start):
    call = start()
    error = call(package=ONE, source=ONE_SOURCE, do="raise KeyError('x' * 10**6)")["error"]
    assert (error["type"], error["ours"]) == ("KeyError", False)
    assert len(json.dumps(error)) < 50_000
    assert "in handle" in error["traceback"]
    assert call(package=ONE, do="raise SystemExit(3)")["error"]["type"] == "SystemExit"
    full = call(package=ONE, do=f"raise OSError(28, {os.strerror(28)!r})")["error"]
    assert "disk is full" in full["message"]
    assert call(package=ONE)["calls"] == 4


def test_a_private_site_sends_the_type_and_frames_and_logs_the_rest(start, tmp_path):
    do = "try: open('patient-4711.png')\nexcept OSError as e: raise ValueError('Doe') from e"
    error = start(FEDSPAN_PRIVATE_ERRORS="1")(package=ONE, source=ONE_SOURCE, do=do)["error"]
    log = tmp_path / ".fedspan/workspace/errors.log"
    assert "patient-4711" not in json.dumps(error) and "Doe" not in json.dumps(error)
    assert error["type"] == "ValueError" and "in handle" in error["traceback"]
    assert str(log) in error["message"]
    assert "patient-4711" in log.read_text() and "ValueError: Doe" in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
