"""What a run asks of differential privacy."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from endpoint_functions.common.checks import check_count, check_number
from endpoint_functions.common.errors import FedspanError, suggestion

UNITS = ("auto", "sample", "group", "client")
LEAST_EPSILON, LEAST_DELTA = 0.05, 1e-12
SMALLEST, LARGEST = 1e-9, 1e9
"""Of a clip or a noise. Beyond them, single precision could not hold their product's square."""
HAS_LEDGER = "ledger"
"""In a task's setup: the run has seen this open site's ledger, so no new one may take its place."""


@dataclass(frozen=True)
class Privacy:
    """Differential privacy, which each site applies for itself.

    Args:
        epsilon: Each client's budget. It derives its noise from this, its size and the planned
            steps, and refuses to spend more.
        delta: The other half of the (epsilon, delta) guarantee. Keep it well below one over the
            number of units.
        clip: The largest norm of one unit's gradient, or for "client" of its change in a round.
        noise: The noise's deviation as a multiple of `clip`, if you would rather fix that.
        unit: What is protected: a "sample", a "group" (all rows of one `Data(group=...)`, such as
            a patient's), or a whole "client". By default it is the group where the data has one,
            and otherwise the sample.
    """

    epsilon: float | None = None
    delta: float = 1e-5
    clip: float = 1.0
    noise: float | None = None
    unit: str = "auto"

    def __post_init__(self) -> None:
        if self.epsilon is None and self.noise is None:
            raise FedspanError("Privacy needs a budget or a noise, as in Privacy(epsilon=3)")
        optional = [name for name in ("epsilon", "noise") if getattr(self, name) is not None]
        for name in ("delta", "clip", *optional):
            # As floats, so that 3 and 3.0 are one setting.
            vars(self)[name] = float(check_number(name, getattr(self, name), positive=True))
        if self.epsilon is not None and self.epsilon < LEAST_EPSILON:
            raise FedspanError(f"epsilon must be at least {LEAST_EPSILON}, not {self.epsilon:g}")
        if not LEAST_DELTA <= self.delta < 1:
            raise FedspanError(
                f"delta must be at least {LEAST_DELTA:g} and below 1, such as 1e-5, "
                f"not {self.delta:g}"
            )
        for name, value in {"clip": self.clip, "noise": self.noise}.items():
            if value is not None and not SMALLEST <= value <= LARGEST:
                raise FedspanError(
                    f"{name} must be between {SMALLEST:g} and {LARGEST:g}, not {value:g}"
                )
        if self.unit not in UNITS:
            raise FedspanError(
                f"there is no unit {self.unit!r}. {suggestion(str(self.unit), UNITS)}"
            )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(value: Mapping[str, Any]) -> "Privacy":
        known = [field.name for field in fields(Privacy)]
        for name in sorted(value.keys() - set(known)):
            raise FedspanError(f"Privacy has no field {name!r}. {suggestion(name, known)}")
        return Privacy(**value)


@dataclass(frozen=True)
class Plan:
    """What the orchestrator says that it will ask for. It sets the noise, and never the budget."""

    run: str = ""
    """Names the run in the ledger. A question outside any run has no name."""
    fits: int = 1
    """How often each client should expect to train."""

    def __post_init__(self) -> None:
        if not isinstance(self.run, str) or not re.fullmatch(r"\w{0,64}", self.run, re.ASCII):
            raise FedspanError(f"{self.run!r} is not the id of a run")
        check_count("the planned number of fits", self.fits)
