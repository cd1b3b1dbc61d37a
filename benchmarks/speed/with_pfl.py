"""The workload in pfl. The driver starts one process a core, joined through gloo."""

import os

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.context import LocalResultMetaData
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from benchmarks.speed.work import add_constant, chosen, report

work = chosen()
is_first = os.environ["RANK"] == "0"
np.random.seed(0)
if work.trains:
    work.samples_of(0)
network = work.build()
network.loss = lambda images, labels: torch.nn.functional.cross_entropy(network(images), labels)
network.metrics = lambda *_, **__: {}  # pfl evaluates in its first round, and the others do not


class Reporter(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if is_first:
            work.after_round(network, central_iteration + 1)
            report(round=central_iteration + 1)
        return False, Metrics()


class AddsConstant(PyTorchModel):
    def do_multiple_epochs_of(self, *_, **__):
        add_constant(network)
        return LocalResultMetaData(num_steps=1)


def samples_of(client):
    return work.samples_of(client) if work.trains else (torch.zeros(1), torch.zeros(1))


model_class = PyTorchModel if work.trains else AddsConstant
users = FederatedDataset(
    lambda client: Dataset(samples_of(client), user_id=str(client)),
    get_user_sampler("minimize_reuse", list(range(work.clients))),
)
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=work.rounds,
        evaluation_frequency=10**6,
        train_cohort_size=work.per_round,
        val_cohort_size=0,
    ),
    SimulatedBackend(training_data=users, val_data=None),
    model_class(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)),
    NNTrainHyperParams(
        local_batch_size=work.batch, local_num_epochs=1, local_learning_rate=work.lr
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Reporter()],
    send_metrics_to_platform=False,
)
if is_first:
    report(outcome=work.outcome(network))
