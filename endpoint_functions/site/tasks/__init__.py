"""The kinds of task. Each file here lists its records as `KINDS`, and needs no line elsewhere."""

import importlib
import pkgutil

from endpoint_functions.site.kind import Kind


def find_kinds() -> dict[str, Kind]:
    names = (f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__))
    return {kind.name: kind for name in names for kind in importlib.import_module(name).KINDS}


KINDS = find_kinds()
