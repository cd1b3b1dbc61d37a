"""The least protection that a site accepts, whatever a study proposes."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.privacy.settings import Privacy
from endpoint_functions.study.terms import Closed, Study

FILE = "floors.toml"


class Floors(Closed, frozen=True):
    """Its operator changes them in a file in the site's folder. They apply at approval."""

    epsilon: Annotated[float, Field(gt=0)] = 8
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    min_samples: Annotated[int, Field(ge=1)] = 20
    min_count: Annotated[int, Field(ge=1)] = 5
    evaluations: Annotated[int, Field(ge=0)] = 500
    """How many an approval without privacy allows."""


def read_floors(folder: Path) -> Floors:
    path = folder / FILE
    if not path.exists():
        return Floors()
    try:
        return Floors.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{first['loc'][0]}: {first['msg']}"
    except ValueError as error:
        reason = str(error)
    keys = ", ".join(Floors.model_fields)
    raise FedspanError(f"{path} cannot be used ({reason}). It may set a number for: {keys}")


def refuse_weaker(study: Study, folder: Path) -> None:
    floors = read_floors(folder).model_dump()
    limits = {"min_samples": study.min_samples, "min_count": study.min_count}
    weaker: dict[str, float] = {name: own for name, own in limits.items() if own < floors[name]}
    if study.privacy:
        privacy = Privacy.from_json(study.privacy).to_json()
        weaker |= {n: privacy[n] for n in ("epsilon", "delta") if privacy[n] > floors[n]}
    if weaker:
        found = "; ".join(f"{n} is {own:g}, against {floors[n]:g}" for n, own in weaker.items())
        name, value = next(iter(weaker.items()))
        raise FedspanError(
            f"nothing is approved, as the study protects less than this site asks: {found}. Ask "
            f"for a stricter study, or lower the site's floors with a line such as "
            f"`{name} = {value}` in {folder / FILE}"
        )
