"""The survey, the agreement and the loading, with no federation around them."""

import json
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from endpoint_functions.data import as_data, forget, load
from endpoint_functions.data.survey.schema import survey
from endpoint_functions.models import agree
from endpoint_functions.objectives import as_objective

CPU = torch.device("cpu")


class Read(NamedTuple):
    schema: dict
    train: list  # Samples, a client
    test: list

    def whole(self, client=0, split="train"):
        return everything(getattr(self, split)[client])

    def names(self, client=0, split="train"):
        return [self.schema["classes"][number] for number in self.whole(client, split)[1]]


def read(*clients, objective="classification", model=None, device=CPU):
    """Open each client as if at a site of its own."""
    forget()
    objective, clients = as_objective(objective), list(map(as_data, clients))
    summaries = {f"site{i}": survey([each], objective)["summary"] for i, each in enumerate(clients)}
    schema = crossed(agree(crossed(summaries), objective, model))
    return Read(
        schema, *zip(*(load(each, schema, objective, device) for each in clients), strict=True)
    )


def crossed(value):
    return json.loads(json.dumps(value, allow_nan=False))


def everything(samples):
    return samples.take(torch.arange(len(samples)))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def picture(path, value=128, size=(8, 8), mode="L", **options):
    """Save a flat image, or an array of pixels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    flat = not isinstance(value, np.ndarray)
    image = Image.new("L" if isinstance(value, int) else "RGB", size, value) if flat else None
    (image.convert(mode) if flat else Image.fromarray(value)).save(path, **options)
    return path
