"""Naming the user's objects by the files that define them, for sites that unpickle nothing."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.values import to_json
from endpoint_functions.objectives.custom import CustomLoss
from endpoint_functions.wire.messages import Json

_FIX = (
    "A locked site runs only the files of its study, and no code from a cell or script. Define it "
    "at the top level of a .py file, name it in the experiment file as FILE.py:NAME, and have the "
    "sites approve what `fedspan study write` then makes"
)


class Namer:
    """Writes objects as a study's values. It knows only what some imported modules define."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._modules = [sys.modules[name] for name in sorted(modules) if name in sys.modules]

    @staticmethod
    def of_files(modules: Mapping[str, str], files: Mapping[str, str]) -> "Namer":
        """For a study's modules, as far as they are imported here. An edited one is refused."""
        for name, path in modules.items():
            own = getattr(sys.modules.get(name), "__file__", None)
            if own and Path(own).exists() and Path(own).read_bytes() != files[path].encode():
                raise FedspanError(
                    f"{own} differs from the {path} in the study. Put it back, or make a new study "
                    "with `fedspan study write` and ask the sites to approve it"
                )
        return Namer(modules)

    def has(self, reference: str) -> bool:
        return any(reference.startswith(f"{module.__name__}:") for module in self._modules)

    def value(self, value: Any) -> Any:
        return to_json(value, self._code)

    def described(self, value: Any, code: Sequence[Any]) -> Any:
        """A value of a job's description, with a name for each item of its `code`."""
        match value:
            case list():
                return [self.described(item, code) for item in value]
            case {"code": int(position)}:
                return self._code(code[position])
            case {"tuple": _} | {"dict": _}:
                return {kind: self.described(items, code) for kind, items in value.items()}
        return value

    def _code(self, value: Any) -> Json:
        if reference := next(self._references(value), None):
            return {"code": reference}
        if isinstance(value, CustomLoss):
            return {"loss": self._code(value.function)}
        if isinstance(value, functools.partial) and not value.args:
            return self._code(value.func) | {"partial": self._options(value.keywords)}
        if reference := next(self._references(type(value)), None):
            with suppress(TypeError, RuntimeError):  # its attributes are not its arguments
                if vars(type(value)(**vars(value))) == vars(value):
                    return {"code": reference, "call": self._options(vars(value))}
            raise FedspanError(
                f"a locked site cannot build this {type(value).__name__} again, as its attributes "
                "are not its arguments. Make it at the top level of its file, and name that object"
            )
        name = getattr(value, "__qualname__", None) or f"this {type(value).__name__}"
        raise FedspanError(f"{name} is in none of the study's files. {_FIX}")

    def _options(self, options: Mapping[str, Any]) -> Json:
        return {name: self.value(option) for name, option in options.items()}

    def _references(self, value: Any) -> Iterator[str]:
        """The module that defines it comes before those that import it."""
        home = getattr(value, "__module__", None)
        for module in sorted(self._modules, key=lambda module: module.__name__ != home):
            for name, known in vars(module).items():
                if known is value and not name.startswith("__"):
                    yield f"{module.__name__}:{name}"
