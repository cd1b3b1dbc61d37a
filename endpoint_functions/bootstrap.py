"""The one function that is submitted to a site.

This file's text is what a worker receives, so it uses only the standard library. Its globals do not
outlive a call there: what must last is kept on the package that it loads.
"""

import base64
import errno
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

PACKAGE = "endpoint_functions"
LIBRARIES = ("torch", "numpy", "safetensors", "zstandard", "cloudpickle", "pydantic")
# For a secure sum, tables and images, each with its name for pip.
SOMETIMES = {name: name for name in ("cryptography", "pyarrow", "torchvision")} | {"PIL": "pillow"}
OLDEST_TORCH = (2, 6)
LONGEST_MESSAGE, LONGEST_TRACEBACK = 4_000, 20_000


class SetupError(Exception):
    """The worker cannot serve. The text is about the machine, so even a private site sends it."""


def package_files(folder: Path) -> dict[str, bytes]:
    """A package's code and data files, by their names in its zip."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        f"{PACKAGE}/{name.as_posix()}": (folder / name).read_bytes()
        for name in sorted(names)
        if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def digest(files: dict[str, bytes]) -> str:
    hashes = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:32]


def has_private_errors() -> bool:
    return os.environ.get("FEDSPAN_PRIVATE_ERRORS", "") not in ("", "0")


def describe_error(error: BaseException, workspace: Path) -> dict[str, Any]:
    """An exception as JSON. A private site keeps the text and sends the type and the frames."""
    advice = _advice(error, workspace)
    message = advice or str(error)
    trace = "".join(part[:LONGEST_MESSAGE] for part in traceback.format_exception(error))
    if has_private_errors():
        logged = log_privately(trace, workspace)
        message = advice or f"this site keeps the text of its errors private; {logged}"
        trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    return {
        "type": type(error).__name__,
        "message": message[:LONGEST_MESSAGE],
        "traceback": trace[-LONGEST_TRACEBACK:],
        "ours": bool(advice) or any(c.__name__ == "FedspanError" for c in type(error).__mro__),
    }


def _advice(error: BaseException, workspace: Path) -> str | None:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in (*LIBRARIES, *SOMETIMES):
        missing = [name for name in LIBRARIES if name == error.name or not _installed(name)]
        missing += [package for name, package in SOMETIMES.items() if name == error.name]
        return (
            f"the worker's Python ({sys.executable}) has no {missing[0]}. At the site, run "
            f"`{sys.executable} -m pip install {' '.join(missing)}`, or start the workers "
            "in an environment that has it"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"the disk is full or over its quota. Free some space (the workspace is {workspace}), "
            "or choose another with Site(workspace=...)"
        )
    return None


def _installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def log_privately(trace: str, workspace: Path) -> str:
    """Keep a text at the site, and say where."""
    path = workspace / "errors.log"
    entry = f"--- {time.strftime('%Y-%m-%d %H:%M:%S %z')}, process {os.getpid()}\n{trace}"
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            log.write(entry.encode(errors="backslashreplace"))
    except OSError as error:
        return f"its log {path} could not be written ({error.strerror})"
    return f"ask its operator to read {path}"


def workspace_path(named: str | None) -> Path:
    """The workspace that a site names, else the default on this machine. It may start with ~."""
    default = Path(os.environ.get("FEDSPAN_HOME", "~/.fedspan"), "workspace")
    return Path(named or os.environ.get("FEDSPAN_WORKSPACE") or default)


def _prepare(workspace: Path) -> None:
    try:
        if not workspace.is_dir():
            workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = workspace.stat()
        # A folder that already holds other things is not fedspan's to lock others out of.
        if status.st_mode & 0o077 and status.st_uid == os.getuid() and not any(workspace.iterdir()):
            workspace.chmod(0o700)
            return
    except OSError as error:
        raise SetupError(
            f"the workspace {workspace} cannot be made ({error.strerror}). "
            "Name a folder that the workers may write to, with Site(workspace=...)"
        ) from error
    if status.st_mode & stat.S_IWOTH:
        raise SetupError(
            f"anyone may write to the workspace {workspace}, and code is run from it. "
            f"Name a folder of your own, such as {workspace / 'fedspan'}"
        )


def _is_loaded(wanted: str) -> bool:
    package: Any = sys.modules.get(PACKAGE)
    # Parts are imported on use, so a purge of the workspace leaves it only half there.
    return getattr(package, "_digest", None) == wanted and os.access(package.__file__, os.F_OK)


def _is_installed(wanted: str) -> bool:
    if hasattr(sys.modules.get(PACKAGE), "_digest"):  # another version is in memory
        return False
    spec = importlib.util.find_spec(PACKAGE)
    return bool(spec and spec.origin and digest(package_files(Path(spec.origin).parent)) == wanted)


def _keep(source: str, folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(source))) as archive:
            archive.extractall(draft)
        if digest(package_files(draft / PACKAGE)) != folder.name:
            raise SetupError("fedspan's source was damaged on its way to the site. Run again")
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # otherwise another worker was quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check_torch() -> None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:  # importing it will say what to install
        return
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise SetupError(
            f"the worker's Python ({sys.executable}) has torch {version}, and fedspan needs "
            f"{oldest} or newer. Upgrade it, or start the workers with a newer module"
        )


def _load(wanted: str, source: str | None, workspace: Path) -> bool:
    """Make `endpoint_functions` the orchestrator's version. False if that takes its source."""
    if sys.version_info < (3, 11):  # noqa: UP036 - a site chooses its own Python
        raise SetupError(
            f"the worker runs Python {sys.version.split()[0]} ({sys.executable}). "
            "Start the workers with Python 3.11 or newer"
        )
    _check_torch()
    with vars(sys).setdefault("_fedspan_lock", threading.Lock()):
        if not _is_loaded(wanted) and not _is_installed(wanted):
            folder = workspace / "source" / wanted
            if folder.is_dir() and digest(package_files(folder / PACKAGE)) != wanted:
                shutil.rmtree(folder, ignore_errors=True)  # as a purge or a power cut leaves it
            if not folder.is_dir():
                if source is None:
                    return False
                _keep(source, folder)
            _forget_package()
            sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
            importlib.invalidate_caches()
        vars(importlib.import_module(PACKAGE))["_digest"] = wanted
    return True


def _forget_package() -> None:
    # Users' modules and `orchestrator` hold the old version's classes, so they go with it.
    for finder in list(sys.meta_path):
        if type(finder).__module__.startswith(f"{PACKAGE}."):
            sys.meta_path.remove(finder)
            for name in getattr(finder, "sources", ()):
                sys.modules.pop(name, None)
    for name in list(sys.modules):
        serving = name.startswith("orchestrator.transport.")  # a local worker's calls arrive there
        if name.partition(".")[0] in (PACKAGE, "orchestrator") and not serving:
            del sys.modules[name]


def raise_if_timed_out(error: BaseException) -> None:
    """Let an endpoint's time limit end the task. Parsl raises it once, as an ordinary exception."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is earlier for earlier in seen):
        if type(link).__name__ == "AppTimeout":
            raise link from None
        seen.append(link)
        link = link.__cause__ or link.__context__


def _show_amd_gpu() -> None:
    """Parsl names a worker's GPU in two variables. ROCm applies one after the other, which leaves
    no GPU to any worker but the first. It reads them once, so this comes before torch."""
    is_amd = Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()
    if is_amd and os.environ.get("CUDA_VISIBLE_DEVICES") == os.environ.get("ROCR_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def prepare_worker(workspace: Path) -> None:
    _prepare(workspace)
    if "ROCR_VISIBLE_DEVICES" in os.environ:
        _show_amd_gpu()


def run(request: dict[str, Any]) -> dict[str, Any]:
    """Answer one request with the orchestrator's version of fedspan. A failure is an answer too."""
    workspace = workspace_path(request.get("workspace"))
    try:
        workspace = workspace.expanduser().absolute()
        prepare_worker(workspace)
        wanted = request["package"]
        if not re.fullmatch("[0-9a-f]{32}", wanted):  # it becomes a folder's name
            raise SetupError("the request names no version of fedspan")
        if not _is_loaded(wanted) and not _load(wanted, request.get("source"), workspace):
            return {"need": "source"}
        entry = importlib.import_module(f"{PACKAGE}.entry")
        answer: dict[str, Any] = entry.handle(request, workspace)
    except (Exception, SystemExit) as error:
        raise_if_timed_out(error)
        return {"error": describe_error(error, workspace)}
    return answer
