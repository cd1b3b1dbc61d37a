"""One fit of a LightningModule, through Lightning's own Trainer.

The Trainer reads fedspan's batches, and a callback brings in the algorithm's correction and what
the client kept. A client's epochs and steps count on across rounds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.objectives.lightning import (
    LightningSteps,
    brings_steps,
    refuse_what_cannot_run,
)
from endpoint_functions.objectives.lightning_trainer import (
    Loader,
    Session,
    defines,
    loads_data,
    replacing,
)
from endpoint_functions.train.batches import Batches, MicroBatches
from endpoint_functions.train.fit import Fit
from endpoint_functions.train.optimization import (
    Optimization,
    build_optimizer,
    checked_scheduler,
    unflatten,
)
from endpoint_functions.train.own_loop import before_each_step, reportable
from endpoint_functions.train.settings import Training, optimizer_settings_given
from endpoint_functions.train.worker_view import WorkerView
from endpoint_functions.wire.tensors import Tensors


def optimization_for(
    worker: WorkerView, training: Training, lr: float, kept: Tensors
) -> Optimization:
    if isinstance(worker.objective, LightningSteps) and not training.loop:
        return LightningOptimization(worker, training, lr, kept)
    if worker.task.round <= 1 and brings_steps(worker.replica.model):
        worker.notice(
            "the run has a loop or an objective of its own, so the LightningModule's training_step "
            "and configure_optimizers are not used"
        )
    return Optimization(worker, training, lr, kept)


class LightningOptimization(Optimization):
    """It has an optimizer only once the Trainer has asked the module for it."""

    def __init__(self, worker: WorkerView, training: Training, lr: float, kept: Tensors) -> None:
        self.worker, self.training, self._lr, self._kept = worker, training, lr, kept
        self.progress: dict[str, Any] = unflatten(kept) if kept else {}
        self.samples_with_a_loss = 0.0
        self._configured: tuple[Any, Any] = None, None

    def fit(
        self,
        batches: Batches,
        steps: Iterable[MicroBatches],
        *,
        parts: int,
        correct: Callable[[], None] | None,
        average: Callable[[], None] | None = None,
    ) -> Fit:
        """A step has at most so many `parts`. `average` shares gradients between processes."""
        worker, replica = self.worker, self.worker.replica
        refuse_what_cannot_run(replica.model, compiles=self.training.compile)
        if worker.task.round <= 1 and loads_data(type(replica.model)):
            worker.notice(
                "the site's data is used, so the LightningModule's prepare_data, setup and "
                "dataloader methods are not called"
            )
        replica.train(replica.model)
        fit = _Fit(self, batches, iter(steps), parts, correct, average)
        with replacing(replica.model, **self._in_place_of_the_modules()):
            fit.run()
        replica.after_training()
        self.samples_with_a_loss = fit.counted
        metrics = reportable(fit.metrics(), worker.notice)
        loss = metrics.pop("loss", float(fit.total) / fit.counted if fit.counted else None)
        return Fit(fit.steps, loss, metrics, self.steady_sgd())

    def _in_place_of_the_modules(self) -> dict[str, Any]:
        worker, training = self.worker, self.training
        if defines(type(worker.replica.model), "configure_optimizers"):
            if not (given := optimizer_settings_given(worker.training)):
                return {}
            name = getattr(training.optimizer, "__name__", training.optimizer)
            worker.notice(
                f"Training sets {given[0]}, so its optimizer, {name}, takes the place of the "
                "LightningModule's configure_optimizers. Leave that out to use the module's"
            )
        # The Trainer needs torch's own optimizer, as a user's loop does.
        stock = replace(training, loop=id, precision="fp32", accumulate=1, processes=1, nodes=1)
        round = max(worker.task.round, 1)
        return {
            "configure_optimizers": lambda: build_optimizer(worker.replica, stock, self._lr, round)
        }

    def adopt(self, trainer: Any, config_class: Any) -> None:
        """Take the Trainer's optimizer and scheduler, and give them what the client kept."""
        configs = trainer.lr_scheduler_configs
        if not trainer.optimizers[0].param_groups:
            raise FedspanError("configure_optimizers must give an optimizer")
        [optimizer] = trainer.optimizers
        if self.training.scheduler:
            if configs:
                raise FedspanError(
                    "Training and configure_optimizers both give a scheduler. Keep one"
                )
            configs.append(config_class(self.training.scheduler(optimizer), interval="step"))
        if len(configs) > 1:
            raise FedspanError(
                "configure_optimizers gives several schedulers. Use a ChainedScheduler"
            )
        scheduler = checked_scheduler(configs[0].scheduler, optimizer) if configs else None
        self._configured = optimizer, scheduler
        super().__init__(self.worker, self.training, self._lr, self._kept)

    def build(self, lr: float) -> tuple[Any, Any]:
        return self._configured

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.progress


class _Fit(Session):
    """Feeds the Trainer one epoch after another, until the round's steps are used up."""

    def __init__(
        self,
        optimization: LightningOptimization,
        batches: Batches,
        steps: Iterator[MicroBatches],
        parts: int,
        correct: Callable[[], None] | None,
        average: Callable[[], None] | None,
    ) -> None:
        super().__init__(optimization.worker.replica.model)
        self._optimization, self._batches, self._steps = optimization, batches, steps
        self._parts, self._correct, self._average = parts, correct, average
        self._kept = optimization.progress
        self._epoch, self._first_step, self._place = self._kept.get("progress", (0, 0, 0))
        self._upcoming: MicroBatches | None = None
        self._weight, self._ends_step, self._is_averaged, self._seen = 1.0, False, False, 0.0
        self._sums, self._weights = defaultdict[str, float](float), defaultdict[str, float](float)
        self._is_last = self._is_cut_short = False
        self._trains = {name: own.requires_grad for name, own in self.model.named_parameters()}
        self.total: Tensor | float = 0.0
        self.counted = 0.0
        self.steps = 0

    def run(self) -> None:
        training, model, kept = self._batches.training, self.model, self._kept
        plugins = []
        if training.precision != "fp32":
            precision = "bf16-mixed" if training.precision == "bf16" else "16-mixed"
            plugins = [self.lightning.plugins.MixedPrecision(precision, model.device.type)]
            if kept.get("scaler"):  # a round is too short to find the scale anew
                plugins[0].load_state_dict(kept["scaler"])
        # The optimizer is built for the parameters that trained when it was first built.
        trained_first = kept.get("trained_first", self._trains)
        _set_requires_grad(model, trained_first)
        with self.running(
            plugins=plugins,
            accumulate_grad_batches=self._parts,
            gradient_clip_val=training.max_grad_norm,
            limit_val_batches=0,
        ) as trainer:
            loop = trainer.fit_loop
            loop.epoch_progress.current.processed = self._epoch
            optimizer_progress = loop.epoch_loop.automatic_optimization.optim_progress.optimizer
            optimizer_progress.step.total.completed = self._first_step
            self._upcoming = next(self._steps, None)
            length = self._batches.steps_an_epoch * self._parts
            trainer.fit(model, Loader(self._epoch_of_batches, length))
            step = trainer.global_step
        self.steps = step - self._first_step
        self._optimization.progress = {
            "progress": [self._epoch, step, self._place],
            "trained_first": trained_first,
            "in_eval": [name for name, module in model.named_modules() if not module.training],
            "scaler": trainer.precision_plugin.state_dict(),
        }

    def metrics(self) -> dict[str, float]:
        return {name: total / self._weights[name] for name, total in self._sums.items()}

    def _epoch_of_batches(self) -> Iterator[Any]:
        """The Trainer tells where a step ends by counting batches, so each is given its number."""
        progress, parts = self.trainer.fit_loop.epoch_loop.batch_progress, self._parts
        # With only `accumulate`, each batch weighs the same, as it does in any Trainer.
        is_cut_here = parts > self._batches.training.accumulate or self._average is not None
        while step := self._upcoming or next(self._steps, None):
            self._upcoming, first = None, self._place * parts
            self._place += 1
            ends_epoch = self._place >= self._batches.steps_an_epoch
            for number, (batch, share) in enumerate(step):
                self._ends_step, self._is_averaged = number == len(step) - 1, False
                progress.current.ready = first + number
                if self._ends_step and not ends_epoch and len(step) < parts:
                    progress.current.ready = first + parts - 1
                    if not number:
                        self.model.zero_grad()
                self._is_last = self._ends_step and ends_epoch
                self._weight = share * parts if is_cut_here else 1.0
                self.samples = share * self._batches.last_size
                self._seen += self.samples
                yield batch
            if ends_epoch:
                return
        self._is_cut_short = True

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        self._optimization.adopt(trainer, self.lightning.utilities.types.LRSchedulerConfig)
        _set_requires_grad(model, self._trains)
        for name, module in model.named_modules():
            module.training &= name not in self._kept.get("in_eval", ())
        if self._correct:
            before_each_step(trainer.optimizers[0], torch.no_grad()(self._correct))

    def on_train_epoch_start(self, *_: Any) -> None:
        self._note_epoch()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = self._is_last

    def on_before_backward(self, _trainer: Any, _model: Any, loss: Tensor) -> None:
        if (weight := self._weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_after_backward(self, *_: Any) -> None:
        if self._average and self._ends_step and not self._is_averaged:
            self._is_averaged = True
            self._average()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.on_after_backward()  # which a batch that was skipped has missed

    def on_train_batch_end(self, _trainer: Any, _model: Any, outputs: Any, *_: Any) -> None:
        if outputs and outputs.get("loss") is not None:
            loss = outputs["loss"].float().reshape(()) * self._parts  # the Trainer divided it
            self.total, self.counted = self.total + loss * self.samples, self.counted + self.samples

    def on_train_epoch_end(self, trainer: Any, _model: Any) -> None:
        whole = self._batches.steps_an_epoch
        if not self._is_cut_short:  # though the module may have ended it early
            for _ in range(whole - self._place):
                next(self._steps, None)
            self._epoch, self._place = self._epoch + 1, 0
            self._upcoming = None if trainer.should_stop else next(self._steps, None)
        trainer.should_stop = self._upcoming is None

    def on_train_end(self, *_: Any) -> None:
        self._note_epoch()

    def _note_epoch(self) -> None:
        for name, value in self.logged().items() if self._seen else ():
            self._sums[name] += value * self._seen
            self._weights[name] += self._seen
        self._seen = 0


def _set_requires_grad(model: Any, trains: dict[str, bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains.get(name, parameter.requires_grad))
