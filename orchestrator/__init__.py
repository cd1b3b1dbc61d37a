"""fedspan: serverless federated learning for PyTorch.

Names are imported on first use, so that the command starts without torch.
"""

import importlib
from typing import TYPE_CHECKING

from endpoint_functions.common.errors import FedspanError

if TYPE_CHECKING:
    from endpoint_functions.common.weights import apply_weights, extract_weights
    from endpoint_functions.data import Data
    from endpoint_functions.learners import Learner
    from endpoint_functions.models import Model
    from endpoint_functions.objectives import Objective
    from endpoint_functions.privacy.settings import Privacy
    from endpoint_functions.train.settings import Training
    from orchestrator.algorithms.base import Algorithm
    from orchestrator.federation import Federation
    from orchestrator.results.run import Run
    from orchestrator.site import Site
    from orchestrator.views.tensorboard import TensorBoard

_HOMES = {
    "Algorithm": "orchestrator.algorithms.base",
    "Data": "endpoint_functions.data",
    "Federation": "orchestrator.federation",
    "Learner": "endpoint_functions.learners",
    "Model": "endpoint_functions.models",
    "Objective": "endpoint_functions.objectives",
    "Privacy": "endpoint_functions.privacy.settings",
    "Run": "orchestrator.results.run",
    "Site": "orchestrator.site",
    "TensorBoard": "orchestrator.views.tensorboard",
    "Training": "endpoint_functions.train.settings",
    "apply_weights": "endpoint_functions.common.weights",
    "extract_weights": "endpoint_functions.common.weights",
}
__all__ = [
    "Algorithm",
    "Data",
    "Federation",
    "FedspanError",
    "Learner",
    "Model",
    "Objective",
    "Privacy",
    "Run",
    "Site",
    "TensorBoard",
    "Training",
    "apply_weights",
    "extract_weights",
]

# Also for one that a constructor raises, such as `Data(...)` or `Sync(...)`.
FedspanError.when_made.append(
    lambda error: importlib.import_module("orchestrator.support.brief_errors").show_briefly(error)
)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        limits = importlib.import_module("orchestrator.support.limits")
        limits.fit_process_limit(torch=name != "Run")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
