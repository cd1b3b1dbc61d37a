"""Sends code to an endpoint through the SDK's Executor, in each way that an open one runs it.

Arguments: the endpoint's id, and a folder in which each piece that runs makes a folder of its name.
Prints each result or error, as JSON.
It is a program of its own, because an Executor's result thread outlives it.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from globus_compute_sdk import Executor
from globus_compute_sdk.sdk.batch import Batch
from globus_compute_sdk.serialize import AllDataStrategies, ComputeSerializer, DillCode, JSONData

from orchestrator.transport.globus.submitter import user_runtime

endpoint, traces = sys.argv[1], Path(sys.argv[2])

# With fedspan's `user_runtime`, the tasks reach the workers that its runs have started.
prepare, runtime = Batch.prepare, user_runtime({"user_config_template": "FEDSPAN_PRIVATE_ERRORS"})
Batch.prepare = lambda batch: prepare(batch) | {"user_runtime": runtime}


def script(way):
    return f"""
import os, sys
os.mkdir({str(traces / way)!r})
sys.path.append({str(traces.parent)!r})  # for the module that is named last
def sent(*a, **k): return 'ran'
"""


class RunsWhenUnpickled:
    def __init__(self, way):
        self.path = str(traces / way)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled_function(path):
    import pathlib

    pathlib.Path(path).mkdir()


class SourceAsData(ComputeSerializer):
    def serialize(self, data):
        return f"st\nsent:{script('source as an argument')}" if data else super().serialize(data)


outcomes = {}
with Executor(
    endpoint, amqp_port=443, api_burst_limit=1, result_serializers=[JSONData()]
) as executor:

    def send(way, function, serializer, *arguments, **keywords):
        executor.serializer = serializer
        future = executor.submit_to_registered_function(function, arguments, keywords)
        outcomes[way] = str(future.exception()) if future.exception() else future.result()

    as_json = ComputeSerializer(strategy_code=DillCode(), strategy_data=JSONData())
    executor.serializer = as_json
    idle = executor.register_source_code("def sent(*a, **k): return 'ran'", "sent")
    source = executor.register_source_code(script("source"), "sent")
    pickled = executor.register_function(pickled_function)

    send("source", source, as_json, {})
    send("dill function", pickled, as_json, str(traces / "dill function"))
    send("dill argument", idle, ComputeSerializer(), RunsWhenUnpickled("dill argument"))
    mixed = ComputeSerializer(strategy_data=AllDataStrategies())
    send("combined argument", idle, mixed, RunsWhenUnpickled("combined argument"))
    send("source as an argument", idle, SourceAsData(strategy_data=JSONData()), {})
    send("second argument", idle, as_json, {}, "/etc")
    send("keyword", idle, as_json, {}, folder="/etc")
    executor.resource_specification = {"unknown": "to the engine"}
    send("resource specification", idle, as_json, {})
    executor.resource_specification = None

    # The SDK checks these names on the sender's machine, and the service passes on any.
    (traces.parent / "named_module.py").write_text(script("result serializer"))
    executor._validated_result_serializers = [SimpleNamespace(import_path="named_module.Strategy")]
    send("result serializer", idle, as_json, {})

print(json.dumps(outcomes))
