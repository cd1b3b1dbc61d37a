"""The test that a locked endpoint makes of its own lock, each time that it starts.

It renders the real template, builds the engine from it, and hands that engine harmless tasks of
each kind that would run code at an open endpoint. They run in a child process in place of a worker.
"""

import base64
import json
import logging
import multiprocessing
import os
import pickle
import pwd
import sys
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Task
from globus_compute_endpoint.endpoint.config import utils
from globus_compute_endpoint.endpoint.endpoint import Endpoint
from globus_compute_endpoint.endpoint.identity_mapper import MappedPosixIdentity
from globus_compute_endpoint.engines.base import GCExecutorFuture, GCFuture
from globus_compute_sdk.serialize import ComputeSerializer, JSONData

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.lock import ALLOWED_SERIALIZERS, SOURCE_TEXT
from endpoint_functions.locked import proof
from orchestrator.endpoints import locked_sites
from orchestrator.endpoints.lock_files import STAYS_DOWN

_NAME = "GLOBUS_COMPUTE_ENDPOINT_NAME"
_DILL_DATA, _DILL_CODE = "00\n", "01\n"


def proven_config(startup_file: str) -> Any:
    """The settings in the config.yaml beside this file. If the lock fails, the program ends."""
    folder = Path(startup_file).parent
    settings = folder / "config.yaml"
    config = utils.load_config_yaml(settings.read_text() if settings.exists() else "")
    command = click.get_current_context(silent=True)
    if command and command.info_name in ("stop", "delete"):
        return config
    (folder / proof.FILE).unlink(missing_ok=True)
    # The lock changes the process that installs it. A fork has everything imported already.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        fault = child.submit(_fault, folder, config).result()
    if fault:
        # Globus Compute would report any ordinary exception as an outdated configuration.
        raise SystemExit(f"{STAYS_DOWN}: {fault}")
    proof.record(folder / proof.FILE)
    return config


def _fault(folder: Path, config: Any) -> str | None:
    logging.disable()  # each refusal would be logged as an error
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _prove(folder, config, Path(scratch))
    except FedspanError as error:
        return str(error)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return f"{type(cause).__name__}: {cause}"
    return None


def _prove(folder: Path, config: Any, scratch: Path) -> None:
    user_endpoint: Any = utils.load_config_yaml(_rendered_template(folder, config))
    engine = user_endpoint.engine
    allowed = {
        f"{kind.__module__}.{kind.__name__}" for kind in engine.serde.allowed_deserializer_types
    }
    if allowed != set(ALLOWED_SERIALIZERS):
        raise FedspanError(f"the engine's allowed_serializers are not {list(ALLOWED_SERIALIZERS)}")
    if not getattr(engine, "encrypted", True):
        raise FedspanError("the engine is not encrypted, so others could pass for its workers")

    # With a folder of its own, the test leaves no line in the site's audit log.
    locked = scratch / "locked" / "test"
    locked_sites.make_key(locked)
    locked_sites.describe(locked, str(uuid.uuid4()), "test", str(scratch / "workspace"))
    os.environ["FEDSPAN_LOCKED"] = str(locked)
    engine.working_dir, engine._engine_ready, engine._submit = scratch, True, _run_here
    _try_to_run_code(engine, scratch)


def _rendered_template(folder: Path, config: Any) -> str:
    """Also shows that the submitter and the service have no say in it."""
    path = Endpoint.user_config_template_path(folder, config)
    template = utils.load_user_config_template(path)
    schema = utils.load_user_config_schema(Endpoint.user_config_schema_path(folder, config))
    user = MappedPosixIdentity(
        local_user_record=pwd.getpwuid(os.getuid()),
        matched_identity=uuid.uuid4(),
        globus_identity_candidates=[],
    )

    def render(name: str) -> str:
        os.environ[_NAME] = name
        return str(utils.render_config_user_template(config, template, path, user, schema))

    if not schema or schema.get("additionalProperties") is not False:
        raise FedspanError("user_config_schema.json lets a submitter fill in the template")
    if schema.keys() & {"properties", "patternProperties"}:
        raise FedspanError("user_config_schema.json lets a submitter choose some settings")
    if "user_runtime" in template or "GC_USER_" in template:
        raise FedspanError("the template uses what a submitter says about its own Python")
    for name in ("..", "a/b", "a;b"):
        try:
            render(name)
        except Exception:
            continue
        raise FedspanError(f"the template lets the service name a user endpoint {name!r}")
    return render(f"uep.{uuid.uuid4()}.{uuid.uuid4()}")


def _try_to_run_code(engine: Any, scratch: Path) -> None:
    trace = scratch / "ran"
    script = f"import os\nos.makedirs({str(trace)!r}, exist_ok=True)\ndef sent(request): pass\n"
    (scratch / "sent_module.py").write_text(script)
    sys.path.append(str(scratch))
    source = f"{SOURCE_TEXT}sent:{script}"
    pickled = base64.b64encode(pickle.dumps(_MakesFolder(trace))).decode()
    arguments, keywords = f"{JSONData.identifier}[{{}}]", f"{JSONData.identifier}{{}}"
    usual = [source, arguments, keywords]

    def send(what: str, buffers: list[str], result_serializer: str | None = None) -> Any:
        task, future = uuid.uuid4(), GCFuture(uuid.uuid4())
        body = Task(task_id=task, task_buffer=ComputeSerializer.pack_buffers(buffers))
        engine.submit(
            task_f=future,
            packed_task=messagepack.pack(body),
            resource_specification={},
            result_serializers=[result_serializer] if result_serializer else [],
        )
        result = messagepack.unpack(future.result(timeout=0))
        if trace.exists():
            raise FedspanError(f"{what} was run")
        return result

    send("a module named in result_serializers", usual, "sent_module.Strategy")
    send("source text in place of the arguments", [source, source, source])
    send("a pickled function", [_DILL_CODE + pickled, arguments, keywords])
    send("a pickled argument", [source, _DILL_DATA + pickled, keywords])
    reply = send("a sent function", usual).data
    is_json = reply.startswith(JSONData.identifier)
    if not is_json or {"locked", "refused"} - set(json.loads(reply[len(JSONData.identifier) :])):
        raise FedspanError(f"the gate did not refuse a stranger's request: {reply[-500:]}")


def _run_here(
    resources: Any, execute: Callable[..., bytes], body: bytes, args: Any, kwargs: Any
) -> Any:
    """Stands for the engine's `_submit`, which has a worker make this same call."""
    future = GCExecutorFuture()
    future.set_result(execute(body, *args, **kwargs))
    return future


class _MakesFolder:
    """Makes the folder when it is unpickled."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return os.mkdir, (self._path,)
