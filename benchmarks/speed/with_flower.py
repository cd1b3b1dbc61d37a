"""The workload in Flower's simulation, with one Ray actor a core."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed.work import CORES, LR, chosen, report, resident_model

work = chosen()
client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message, context):
    model = resident_model(work)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    samples = work.train(model, optimizer, context.node_config["partition-id"])
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": samples}),
    }
    return Message(RecordDict(content), reply_to=message)


@server_app.main()
def serve(grid, context):
    model = work.build()
    strategy = FedAvg(
        fraction_train=work.per_round / work.clients,
        fraction_evaluate=0.0,
        min_train_nodes=work.per_round,
        min_available_nodes=work.clients,
    )
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=work.rounds if work.clients < 100 else 4,
        evaluate_fn=lambda round, _: report(round=round) if round else None,
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    report(outcome=work.outcome(model))


resources = {"num_cpus": 1, "num_gpus": 0}
ray = {"num_cpus": CORES, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
config = {"client_resources": resources, "init_args": ray}
run_simulation(server_app, client_app, work.clients, backend_config=config)
