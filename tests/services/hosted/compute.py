"""Globus Compute's web service: endpoints, functions, tasks and their results."""

import json
import time
import uuid
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Task

from tests.services.hosted import Refusal
from tests.services.hosted.broker import Publisher, consume, queue_info
from tests.services.rabbitmq import URL

REQUEST_BYTES = 10_000_000
REQUESTS, WINDOW_SECONDS = 20, 10
KEPT_RESULT_BYTES = 200_000_000  # stands for the 30 minutes that the service keeps a result
GROUP_PREFIX = "group."


@dataclass
class Endpoint:
    owner: str
    online_until: float


class Compute:
    def __init__(self):
        self.endpoints, self.functions, self.tasks, self.start_failures = {}, {}, {}, {}
        self.kept, self.kept_bytes = deque(), 0
        self.reset()
        self.broker = Publisher()
        for queue, handle in [("results", self.on_result), ("heartbeats", self.on_heartbeat)]:
            self.broker.declare(queue)
            consume(queue, handle)

    def reset(self, watch=(), refuse=(), result=None, high_assurance=False, queues=True):
        """Zero the counts and the rate's window, and set what a test wants to go wrong."""
        self.traffic = Counter()
        self.recent = defaultdict(deque)
        self.watched, self.refusals = watch, deque(refuse)
        self.forged_result, self.high_assurance, self.queues = result, high_assurance, queues
        return {}

    def admit(self, caller, size):
        self.traffic.update(requests=1, bytes_down=size)
        now, recent = time.monotonic(), self.recent[caller]
        while recent and recent[0] <= now - WINDOW_SECONDS:
            recent.popleft()
        if len(recent) >= REQUESTS:
            self.traffic["rate_refusals"] += 1
            raise Refusal(429, "TOO_MANY_REQUESTS", "More than 20 requests in 10 seconds")
        recent.append(now)
        if size > REQUEST_BYTES:
            self.traffic["size_refusals"] += 1
            raise Refusal(413, "TASK_PAYLOAD_TOO_LARGE", f"{size} bytes exceed 10 MB")

    def watch(self, body):
        self.traffic["watched"] += sum(text.encode() in body for text in self.watched)

    def version(self, caller, body):
        return {"min_sdk_version": "4.0.0", "min_ep_version": "4.0.0"}

    def register_endpoint(self, caller, body, endpoint=None):
        if endpoint:
            self._owned(caller, endpoint)
        endpoint = endpoint or str(uuid.uuid4())
        self.broker.declare(f"commands.{endpoint}")
        self.endpoints[endpoint] = Endpoint(caller, 0)
        return {
            "endpoint_id": endpoint,
            "command_queue_info": queue_info(f"commands.{endpoint}"),
            "heartbeat_queue_info": queue_info("heartbeats"),
        }

    def endpoint_status(self, caller, body, endpoint):
        online = self._owned(caller, endpoint).online_until > time.monotonic()
        return {"status": "online" if online else "offline"}

    def delete_endpoint(self, caller, body, endpoint):
        self._owned(caller, endpoint)
        del self.endpoints[endpoint]
        return {}

    def register_function(self, caller, body):
        code, function = body["function_code"], str(uuid.uuid4())
        if not body.get("serialized", True):
            code = f"st\n{body['function_name']}:{code}"
            code = f"{len(code)}\n{code}"
        self.functions[function] = (caller, code)
        return {"function_uuid": function}

    def result_queues(self, caller, body):
        if not self.queues:
            raise Refusal(503, "SERVICE_UNAVAILABLE", "No result queues")
        return {"connection_url": URL, "queue_prefix": GROUP_PREFIX}

    def submit(self, caller, body, endpoint):
        if self.refusals:
            raise Refusal(*self.refusals.popleft(), "Refused at a test's request")
        if self.endpoint_status(caller, None, endpoint)["status"] != "online":
            self.traffic["offline_refusals"] += 1
            raise Refusal(422, "ENDPOINT_NOT_ONLINE", f"Endpoint {endpoint} is not online")
        for function in body["tasks"]:
            if self.functions.get(function, [None])[0] != caller:
                raise Refusal(404, "FUNCTION_NOT_FOUND", f"No function {function}")
        child = self._start_user_endpoint(caller, body, endpoint)
        group = body.get("task_group_id") or str(uuid.uuid4())
        self.broker.declare(GROUP_PREFIX + group)
        self.traffic["submits"] += 1
        tasks = {
            function: [self._queue(body, child, group, function, payload) for payload in payloads]
            for function, payloads in body["tasks"].items()
        }
        ids = {"request_id": str(uuid.uuid4()), "task_group_id": group, "endpoint_id": endpoint}
        return ids | {"tasks": tasks}

    def task(self, caller, body, task):
        return self.tasks.get(task, {"task_id": task, "status": "unknown"})

    def batch_status(self, caller, body):
        return {"results": {task: self.task(caller, None, task) for task in body["task_ids"]}}

    def on_result(self, body):
        self.watch(body)
        result = messagepack.unpack(body)
        task = self.tasks.get(str(result.task_id))
        if task is None:
            return
        self.traffic.update(results=1, bytes_up=len(body))
        if self.forged_result is not None:
            result.data = self.forged_result
            body = messagepack.pack(result)
        task["exception" if result.is_error else "result"] = result.data
        task.update(status="failed" if result.is_error else "success", completion_t=time.time())
        self.kept.append((task["task_id"], len(body) + 1000))
        self.kept_bytes += self.kept[-1][1]
        while self.kept_bytes > KEPT_RESULT_BYTES:
            oldest, size = self.kept.popleft()
            self.kept_bytes -= size
            self.tasks.pop(oldest, None)
        headers = {}
        if self.high_assurance:
            result.data = ""
            body, headers = messagepack.pack(result), {"high_assurance": True}
        self.broker.publish(GROUP_PREFIX + task["group"], body, headers=headers)

    def on_heartbeat(self, body):
        report = messagepack.unpack(body)
        sender, state = str(report.endpoint_id), report.global_state
        if "error" in state:
            self.start_failures[sender] = state["error"]
        elif sender in self.endpoints:
            self.endpoints[sender].online_until = time.monotonic() + 3 * state["heartbeat_period"]

    def _owned(self, caller, endpoint):
        if endpoint not in self.endpoints:
            raise Refusal(404, "ENDPOINT_NOT_FOUND", f"No endpoint {endpoint}")
        if self.endpoints[endpoint].owner != caller:
            raise Refusal(403, "ENDPOINT_ACCESS_FORBIDDEN", "Unauthorized access to endpoint")
        return self.endpoints[endpoint]

    def _start_user_endpoint(self, caller, body, endpoint):
        config = body.get("user_endpoint_config", {})
        child = str(uuid.uuid5(uuid.UUID(endpoint), json.dumps(config, sort_keys=True)))
        if child in self.start_failures:
            raise Refusal(422, "SEMANTICALLY_INVALID", self.start_failures.pop(child))
        self.broker.declare(f"tasks.{child}")
        command = {
            "command": "cmd_start_endpoint",
            "globus_username": f"{caller}@clients.auth.globus.org",
            "globus_effective_identity": caller,
            "globus_identity_set": [{"sub": caller}],
            "kwargs": {
                "name": f"uep.{endpoint}.{child}",
                "user_opts": config,
                "user_runtime": body.get("user_runtime", {}),
                "amqp_creds": {
                    "endpoint_id": child,
                    "task_queue_info": queue_info(f"tasks.{child}"),
                    "result_queue_info": queue_info("results"),
                    "heartbeat_queue_info": queue_info("heartbeats"),
                },
            },
        }
        self.broker.publish(
            f"commands.{endpoint}", json.dumps(command), content_type="application/json"
        )
        return child

    def _queue(self, body, child, group, function, payload):
        task = str(uuid.uuid4())
        self.traffic["tasks"] += 1
        self.tasks[task] = {"task_id": task, "status": "waiting-for-ep", "group": group}
        message = Task(task_id=task, task_buffer=self.functions[function][1] + payload)
        headers = {
            "task_uuid": task,
            "function_uuid": function,
            "result_serializers": body.get("result_serializers") or [],
            "resource_specification": json.dumps(body.get("resource_specification")),
        }
        self.broker.publish(f"tasks.{child}", messagepack.pack(message), headers=headers)
        return task
