"""A LightningModule at a site, against Lightning's own Trainer."""

import copy
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from orchestrator import Federation, FedspanError, Objective, Run, Training, algorithms
from tests.helpers import blobs, site, small_net, train
from tests.train.test_nothing_ignored import notices

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TRAIN, TEST = blobs(44), blobs(300, seed=1)
IN_ORDER = Training(batch_size=8, shuffle=False, keep_optimizer=True)


@pytest.fixture(scope="module")
def lightning():
    return pytest.importorskip("lightning")


@pytest.fixture(scope="module")
def Classifier(lightning):
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self, interval="epoch"):
            super().__init__()
            self.save_hyperparameters()
            self.net = small_net()
            self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
            self.register_buffer("trail", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            scores = self.net(batch[0])
            penalty = scores.square().mean() * 0.01 * (self.current_epoch + batch_idx)
            self.log("train/penalty", penalty, on_step=False, on_epoch=True)
            return {"loss": F.cross_entropy(scores, batch[1], label_smoothing=0.1) + penalty}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trail.mul_(0.9).add_(outputs["loss"] * self.global_step)

        def on_train_epoch_end(self):
            self.trail.add_(self.optimizers().param_groups[0]["lr"] + self.current_epoch)

        def validation_step(self, batch, batch_idx):
            scores, labels = self.net(batch[0]), batch[1]
            self.f1.update(scores, labels)
            right = (scores.argmax(1) == labels).float().mean()
            self.log_dict({"val_loss": F.cross_entropy(scores, labels), "val_acc": right})
            self.log("val_f1", self.f1)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
            halving = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
            if self.hparams.interval == "epoch":
                return [optimizer], [halving]
            schedule = {"scheduler": halving, "interval": "step", "frequency": 3}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    return Classifier


def by_its_trainer(lightning, module, epochs, data=TRAIN, **options):
    twin = copy.deepcopy(module)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    trainer.fit(twin, DataLoader(data, 8), DataLoader(TEST, 32))
    return twin, {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_one_client_gets_its_trainers_weights_and_numbers(lightning, Classifier, interval):
    module = Classifier(interval)
    expected, logged = by_its_trainer(lightning, module, epochs=4)
    run = train([site("a", (TRAIN, TEST))], module, rounds=4, training=IN_ORDER)
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict())
    ours = {"val_loss": "test_loss", "val_acc": "test_accuracy", "val_f1": "test_f1"}
    for theirs, name in (ours | {"train/penalty": "train_penalty"}).items():
        assert run.history[-1][name] == pytest.approx(logged[theirs], rel=1e-4)
    assert notices(run) == ""
    loaded = Run.load(run.folder, model=Classifier).model
    with Federation([site("a", (TRAIN, TEST))]) as federation:
        assert federation.evaluate(loaded)["test_f1"] == pytest.approx(logged["val_f1"], rel=1e-4)


def random_module(lightning, seed):
    """A module with a random half of the hooks, each of which leaves its mark on the weights."""

    def training_step(self, batch, batch_idx):
        self.outputs.append(batch[1].float().mean())
        if self.skips and batch_idx == 3:
            return None
        return F.cross_entropy(self.net(batch[0]), batch[1]) * (1 + self.global_step / 50)

    def on_train_epoch_end(self):
        self.log("train_label", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=0.2, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]

    def on_train_epoch_start(self):
        if self.current_epoch in (0, 2):
            self.net[0].requires_grad_(self.current_epoch == 2)
            self.net[1].train(self.current_epoch == 2)

    def on_after_backward(self):
        self.net[-1].bias.grad.mul_(0.5)

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        self.net[-1].weight.data.mul_(0.99)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.3, "norm")

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.3, batch[1]

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 4) else None

    def validation_step(self, batch, batch_idx):
        self.log("val_mean", self.net(batch[0]).mean() + self.current_epoch)

    always = [training_step, on_train_epoch_end, configure_optimizers, validation_step]
    perhaps = [on_train_epoch_start, on_after_backward, optimizer_step]
    perhaps += [configure_gradient_clipping, on_before_batch_transfer, on_train_batch_start]
    draw = random.Random(seed)
    hooks = {hook.__name__: hook for hook in always + draw.sample(perhaps, 4)}
    module = type("Random", (lightning.LightningModule,), hooks)()
    module.net, module.outputs = small_net(seed, batch_norm=True), []
    module.skips, module.interval = seed % 2, draw.choice(["step", "epoch"])
    return module


@pytest.mark.parametrize(("seed", "accumulate"), list(enumerate([1, 1, 2, 2, 4, 1])))
def test_random_hooks_give_its_trainers_weights_and_numbers(lightning, seed, accumulate):
    module = random_module(lightning, seed)
    expected, logged = by_its_trainer(lightning, module, 4, accumulate_grad_batches=accumulate)
    epochs = 1 + seed // 5
    training = replace(IN_ORDER, accumulate=accumulate, epochs=epochs)
    run = train([site("a", (TRAIN, TEST))], module, rounds=4 // epochs, training=training)
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict())
    assert run.history[-1]["train_label"] == pytest.approx(logged["train_label"], rel=1e-5)
    assert run.history[-1]["test_mean"] == pytest.approx(logged["val_mean"], rel=1e-4)


def test_an_epoch_goes_on_across_rounds_that_count_steps(lightning, Classifier):
    same = torch.utils.data.TensorDataset(
        *(side[:8].repeat(6, *[1] * (side.ndim - 1)) for side in TRAIN.tensors)
    )
    expected, _ = by_its_trainer(lightning, Classifier(), 4, same)
    run = train([site("a", same)], Classifier(), rounds=6, training=replace(IN_ORDER, steps=4))
    torch.testing.assert_close(run.model.net.state_dict(), expected.net.state_dict())


def test_a_function_may_import_lightning_itself():
    script = """
from orchestrator.results.objective_choice import DEFAULT_OBJECTIVE, objective_for
def build():
    import pytorch_lightning
    return type("Own", (pytorch_lightning.LightningModule,), {"training_step": id})()
print(objective_for(build, DEFAULT_OBJECTIVE))
"""
    assert "Lightning" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_whole_numbers_are_learned_as_numbers_or_refused(lightning):
    class Dosing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def forward(self, x):
            return self.line(x)

        def training_step(self, batch):
            return F.mse_loss(self(batch[0]), batch[1])

    rows = [f"{n % 10},{100 + 50 * (n % 10)}" for n in range(200)]
    Path("doses.csv").write_text("\n".join(["weight,label", *rows]))
    sites, options = [site("a", "doses.csv")], {"rounds": 4, "training": Training(lr=0.2)}
    with pytest.raises(FedspanError, match=r"read as 10 classes.*target='values'"):
        train(sites, Dosing(), **options)
    run = train(sites, Dosing(), objective=Objective.named("lightning")(target="values"), **options)
    assert run.predict([{"weight": 4}])[0]["prediction"] == pytest.approx(300, abs=1)


@pytest.fixture(scope="module")
def Bare(lightning):
    class Bare(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_net()

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch):
            self.log("train_size", float(len(batch[0])))
            return 2 * F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Bare


@pytest.mark.parametrize("algorithm", [algorithms.FedAvg(), algorithms.FedProx()])
def test_three_clients_reach_its_trainers_accuracy_in_as_many_steps(lightning, Bare, algorithm):
    class WithAdam(Bare):
        def validation_step(self, batch, batch_idx):
            self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    parts = [blobs(80, seed) for seed in (2, 3, 4)]
    _, logged = by_its_trainer(lightning, WithAdam(), 5, torch.utils.data.ConcatDataset(parts))
    sites = [site("a", [(part, TEST) for part in parts])]
    options = {"training": Training(batch_size=8, epochs=3), "algorithm": algorithm}
    run = train(sites, lambda: WithAdam(), rounds=5, **options)
    assert run.history[-1]["test_acc"] > logged["val_acc"] - 0.02 > 0.75


@pytest.mark.parametrize("algorithm", [algorithms.Scaffold(), algorithms.FedNova()])
def test_algorithms_read_the_modules_own_rate(Bare, algorithm):
    sites = [site("a", [(blobs(40), TEST), blobs(70, seed=2)])]
    run = train(sites, Bare, rounds=2, algorithm=algorithm)
    plain = train(sites, small_net(), rounds=2, algorithm=algorithm, training=Training(lr=0.2))
    torch.testing.assert_close(run.model.net.state_dict(), plain.model.state_dict())
    assert run.history[-1]["test_loss"] == pytest.approx(2 * plain.history[-1]["test_loss"])
    assert "test_size" not in run.history[-1]


@pytest.mark.parametrize(
    ("options", "rate", "notice"),
    [
        ({"objective": "classification"}, 0.01, "training_step and configure_optimizers are not"),
        ({"training": Training(lr=0.3)}, 0.6, "takes the place of"),
        ({"training": Training(lr=0.01)}, 0.02, "Training sets lr"),
        ({"training": Training(optimizer="sgd")}, 0.02, "Training sets optimizer"),
    ],
)
def test_what_the_user_names_wins_with_a_notice(Bare, options, rate, notice):
    run = train([site("a", TRAIN)], Bare(), **options)
    plain = train([site("a", TRAIN)], small_net(), training=Training(lr=rate))
    torch.testing.assert_close(run.model.net.state_dict(), plain.model.state_dict())
    assert notice in notices(run)


def test_it_passes_a_check_on_another_device(Bare, other_device):
    with Federation([site("a", (TRAIN, TEST), device=other_device)]) as federation:
        check = federation.check(Bare())
    assert check.ok, check.rows


def test_processes_share_its_batches(Bare):
    one, two = (
        train([site("a", TRAIN)], Bare(), rounds=2, training=Training(processes=count)).model
        for count in (1, 2)
    )
    torch.testing.assert_close(two.state_dict(), one.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_near_the_whole(Bare, precision, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # which a Trainer of its own would refuse
    whole, mixed = (
        train([site("a", TRAIN)], Bare(), rounds=3, training=Training(batch_size=4, precision=each))
        for each in ("fp32", precision)
    )
    losses = [run.history[-1]["train_loss"] for run in (whole, mixed)]
    assert losses[1] != losses[0] == pytest.approx(losses[1], rel=0.1)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def on_plateau(module):
    optimizer = sgd(module)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"automatic_optimization": False}, "optimizes manually"),
        ({"configure_optimizers": lambda self: [sgd(self), sgd(self)]}, "multiple optimizers"),
        ({"configure_optimizers": on_plateau}, "ReduceLROnPlateau"),
        (
            {"configure_optimizers": lambda self: self.trainer.estimated_stepping_batches},
            "uses trainer.estimated_stepping_batches",
        ),
        ({"training_step": lambda self, batch: self.trainer.max_epochs}, "uses trainer.max_epochs"),
        ({"training_epoch_end": lambda *_: None}, "training_epoch_end would never be called"),
        ({"validation_epoch_end": lambda *_: None}, "has on_validation_epoch_end"),
        ({"training_step": lambda self, batch: self.log("n", 1, reduce_fx="max")}, "reduce_fx"),
    ],
)
def test_what_cannot_be_honoured_is_refused(Bare, members, message):
    with pytest.raises(FedspanError, match=message) as error:
        train([site("a", TRAIN)], type("Odd", (Bare,), members)())
    shows_only_at_work = members.keys() & {"configure_optimizers", "training_step"}
    assert shows_only_at_work or "round 1" not in str(error.value)


def test_any_module_can_be_evaluated(Bare):
    members = {"automatic_optimization": False, "configure_callbacks": lambda self: 1 / 0}
    module = type("Manual", (Bare,), members)()
    with Federation([site("a", (TRAIN, TEST))]) as federation:
        found = federation.evaluate(module)["test_loss"]
    inputs, labels = TEST.tensors
    assert found == pytest.approx(2 * F.cross_entropy(module(inputs), labels).item(), rel=1e-5)


def test_micro_batches_take_the_steps_of_whole_ones(Bare):
    class Tight(Bare):
        def training_step(self, batch):
            if len(batch[0]) > 4:
                raise torch.OutOfMemoryError
            return super().training_step(batch)

    training = Training(batch_size=14, steps=6)  # an epoch ends in a batch of two
    whole, cut = (
        train([site("a", TRAIN)], kind(), rounds=2, training=training) for kind in (Bare, Tight)
    )
    torch.testing.assert_close(cut.model.state_dict(), whole.model.state_dict())
    assert cut.history[1]["train_loss"] == pytest.approx(whole.history[1]["train_loss"], rel=1e-5)
