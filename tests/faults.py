"""An executor that fails, delays, repeats or alters calls as a test scripts it."""

import json
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor


def kind_of(request):
    """ "train", "evaluate" and so on for a task, else the name of the operation."""
    return request["task"]["kind"] if request["op"] == "run" else request["op"]


def is_training(request, round=None):
    return kind_of(request) == "train" and round in (None, request["task"]["round"])


class Scripted(Executor):
    """`script(request, run)` stands between the orchestrator and a real site in this process.

    It returns the answer, usually `run(request)`. Requests and answers pass through JSON. A
    request for which `swallow` is true gets a future that never resolves, and holds no worker.
    """

    def __init__(self, script=None, *, swallow=None, workers=1):
        self.script = script or (lambda request, run: run(request))
        self.swallow = swallow or (lambda request: False)
        self.requests = []
        self._pool = ThreadPoolExecutor(workers)
        self._lock = threading.Lock()

    def submit(self, function, request):
        request = json.loads(json.dumps(request))
        with self._lock:
            self.requests.append(request)
        if self.swallow(request):
            return Future()

        def run(request):
            return json.loads(json.dumps(function(request)))

        return self._pool.submit(self.script, request, run)

    def count(self, kind):
        return sum(kind_of(request) == kind for request in self.requests)


def once(condition):
    """`condition`, but true only the first time."""
    used = []

    def first_time(*arguments):
        if used or not condition(*arguments):
            return False
        used.append(True)
        return True

    return first_time
