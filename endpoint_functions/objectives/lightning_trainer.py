"""Lightning's own Trainer, set up to leave the device, the data and the process to the site.

Lightning goes by two names, so its classes are looked up in the package that the module is from.
"""

import importlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

from endpoint_functions.common.errors import FedspanError

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_STAGES = ("train", "training", "val", "valid", "validation", "test")
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
_NOT_THE_USERS_DOING = "You defined a `validation_step` but|.*available but not used"


def package_of(kind: type) -> str | None:
    """None unless it is a class of LightningModule."""
    bases = (base for base in kind.__mro__ if base.__name__ == "LightningModule")
    return next(filter(None, (_PACKAGES.get(_origin(base)) for base in bases)), None)


def is_installed() -> bool:
    return any(map(find_spec, _PACKAGES))


def defines(kind: type, method: str) -> bool:
    """Whether the user's class has a method of its own, and not only Lightning's."""
    owner = next((base for base in kind.__mro__ if method in vars(base)), None)
    return owner is not None and _origin(owner) not in _PACKAGES


def loads_data(kind: type) -> bool:
    return any(defines(kind, name) for name in ("prepare_data", *_LOADERS))


def _origin(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@contextmanager
def replacing(module: object, /, **attributes: object) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def nothing(*_: object, **__: object) -> None:
    pass


class Loader:
    """Batches for a Trainer. With a length, it reads none ahead."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: int) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return self._length


class Session:
    """One call of a Trainer on a worker's model. A subclass's `on_...` methods are its callback."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.lightning: Any = importlib.import_module(str(package_of(type(model))))
        self.trainer: Any = None
        self.samples = 1.0
        """Those of the batch in hand, which Lightning would have to guess."""
        self._names: dict[str, str] = {}
        self._error: BaseException | None = None

    @contextmanager
    def running(self, *, plugins: list[Any], **options: Any) -> Iterator[Any]:
        lightning, model = self.lightning, self.model
        hooks = {name: getattr(self, name) for name in dir(type(self)) if name.startswith("on_")}
        callback = lightning.Callback()
        vars(callback).update(hooks)
        for module in model.modules():  # they may hold another client's counts
            if hasattr(type(module), "compute") and hasattr(type(module), "reset"):
                module.reset()
        of_data = ("prepare_data", "setup", "teardown") if loads_data(type(model)) else ()
        environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
        strategy, trainer = _site_classes(lightning)
        warnings.filterwarnings("ignore", _NOT_THE_USERS_DOING)
        banner = logging.getLogger(f"{lightning.__name__}.utilities.rank_zero")
        banner.addFilter(is_warning := lambda record: record.levelno >= logging.WARNING)
        try:
            self.trainer = trainer(
                strategy=strategy(device=model.device),
                accelerator="cpu",  # the one that does nothing; the strategy has the device
                # Otherwise it would take a batch job's variables for a cluster of its own.
                plugins=[environments.LightningEnvironment(), *plugins],
                callbacks=[callback],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                inference_mode=False,
                max_epochs=-1,
                **options,
            )
            with replacing(model, log=self._log, **dict.fromkeys(of_data, nothing)):
                yield self.trainer
        except SystemExit:  # its answer to Ctrl-C
            if isinstance(self._error, KeyboardInterrupt):
                raise self._error from None
            raise
        finally:
            banner.removeFilter(is_warning)
            model.trainer = None

    def on_exception(self, _trainer: Any, _model: Any, error: BaseException) -> None:
        self._error = error

    def has_logged(self, short: str) -> bool:
        return short in self._names

    def logged(self) -> dict[str, float]:
        """The last epoch's numbers, without their stage: the history has prefixes of its own."""
        found = self.trainer.callback_metrics
        return {short: float(found[name]) for short, name in self._names.items() if name in found}

    def _log(self, name: str, value: Any, *_where: object, **options: Any) -> None:
        """The history has no place for steps, so every number is logged for its epoch."""
        if options.get("reduce_fx", "mean") not in ("mean", "avg", torch.mean):
            raise FedspanError(f"self.log({name!r}) can only be averaged. Leave out reduce_fx")
        stage, _, rest = name.replace("/", "_", 1).partition("_")
        short = rest if stage in _STAGES and rest else name
        if (earlier := self._names.setdefault(short, name)) != name:
            raise FedspanError(f"self.log got {earlier!r} and {name!r}, both {short!r}. Rename one")
        options = options | {"on_step": False, "on_epoch": True, "logger": False}
        options["batch_size"] = options.get("batch_size") or self.samples
        type(self.model).log(self.model, name, value, **options)


@cache
def _site_classes(lightning: Any) -> tuple[type, type]:
    class SiteStrategy(lightning.strategies.SingleDeviceStrategy):  # type: ignore[misc]
        setup_environment = model_to_device = teardown = nothing

    def unknown(name: str) -> property:
        def get(trainer: Any) -> Any:
            if sys._getframe(1).f_globals["__name__"].partition(".")[0] not in _PACKAGES:
                _refuse(name)
            return getattr(lightning.Trainer, name).fget(trainer)

        return property(get)

    class SiteTrainer(lightning.Trainer):  # type: ignore[misc]
        """Lightning would answer these for one round, where a module means the whole run."""

        max_epochs, max_steps = unknown("max_epochs"), unknown("max_steps")
        estimated_stepping_batches = unknown("estimated_stepping_batches")

    return SiteStrategy, SiteTrainer


def _refuse(name: str) -> NoReturn:
    raise FedspanError(
        f"the LightningModule uses trainer.{name}, and a site does not know how long the run will "
        "be. Give the module that value as an argument instead"
    )
