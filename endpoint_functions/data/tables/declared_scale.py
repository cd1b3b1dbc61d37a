"""`Data(scale=...)`: columns' means and deviations that are known, and so not measured."""

import math
from collections.abc import Collection, Mapping

from endpoint_functions.common.checks import plain_value
from endpoint_functions.common.errors import FedspanError, suggestion
from endpoint_functions.data.sources.names import normalize_name
from endpoint_functions.data.sources.request import Request

_FORM = "scale gives each column its mean and deviation, as in scale={'age': [55, 10]}"


def declared_scale(request: Request, numeric: Collection[str]) -> dict[str, list[float]]:
    given = request.option("scale", {})
    if not isinstance(given, Mapping):
        raise FedspanError(f"{_FORM}, not {given!r}.")
    scale = {}
    for written, pair in given.items():
        name = normalize_name(str(written))
        if name not in numeric:
            raise FedspanError(
                f"scale names {written!r}, which is no input column of numbers. "
                + suggestion(name, numeric)
            )
        match plain_value(pair):
            case [int() | float() as mean, int() | float() as deviation] if (
                math.isfinite(mean) and 0 < deviation < math.inf
            ):
                scale[name] = [float(mean), float(deviation)]
            case _:
                raise FedspanError(f"{_FORM}, with a deviation above 0. {written!r} has {pair!r}.")
    return scale
