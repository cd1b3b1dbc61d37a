"""From a model's outputs to predictions."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from endpoint_functions.objectives.classification import class_logits

Settings = Mapping[str, Any]
Prediction = dict[str, Any]


def main_output(output: Any) -> Any:
    """The scores, out of an output that has more."""
    if isinstance(output, Mapping):
        return output.get("logits", output.get("out"))
    return output[0] if isinstance(output, tuple | list) else output


def _rows(output: Any) -> Tensor:
    scores: Tensor = main_output(output)
    return scores.cpu().double().reshape(len(scores), -1)


def _class_names(settings: Settings, count: int) -> list[str]:
    """A model may have more outputs than the sites had classes."""
    named = list(settings.get("classes", ()))
    return named + [f"output {n}" if named else str(n) for n in range(len(named), count)]


def read_classes(output: Any, settings: Settings) -> list[Prediction]:
    scores, gives = _rows(output), settings["model_gives"]
    # The user's own code may mean something else by them, unless there is one for each class.
    spare = scores.shape[1] - max(2, settings["outputs"])
    if (gives == "outputs" and spare < 0) or (gives == "anything" and spare):
        return read_outputs(output, settings)
    if gives != "probabilities":
        shares = class_logits(scores).softmax(1)
    else:
        shares = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
    names = _class_names(settings, shares.shape[1])
    by_name = map(dict, map(zip, repeat(names), shares.tolist()))
    return [
        {"prediction": names[best], "probabilities": row}
        for best, row in zip(shares.argmax(1).tolist(), by_name, strict=True)
    ]


def read_tags(output: Any, settings: Settings) -> list[Prediction]:
    scores = _rows(output)
    shares = scores if settings["model_gives"] == "probabilities" else scores.sigmoid()
    names = _class_names(settings, shares.shape[1])
    rows = [dict(zip(names, row, strict=True)) for row in shares.tolist()]
    return [
        {"prediction": [name for name in names if row[name] > 0.5], "probabilities": row}
        for row in rows
    ]


def read_values(output: Any, settings: Settings) -> list[Prediction]:
    """In the targets' own units."""
    if _rows(output).shape[1] != settings["outputs"]:  # as a mean with its variance
        return read_outputs(output, settings)
    std = torch.tensor(settings.get("target_std", 1.0), dtype=torch.float64)
    mean = torch.tensor(settings.get("target_mean", 0.0), dtype=torch.float64)
    return read_outputs(_rows(output) * std + mean, settings)


def read_outputs(output: Any, settings: Settings) -> list[Prediction]:
    """As the model gives them: one number, or a list."""
    scores = main_output(output)
    if isinstance(scores, Tensor):
        scores = scores.flatten() if scores.numel() == len(scores) else scores
        return [{"prediction": row} for row in scores.tolist()]
    return [{"prediction": row.item() if row.numel() == 1 else row.tolist()} for row in scores]


def read_actions(output: Any, settings: Settings) -> list[Prediction]:
    return [{"prediction": action} for action in _rows(output).argmax(1).tolist()]


def read_masks(output: Any, settings: Settings) -> list[Prediction]:
    """Each pixel's class number at the model's input size, and each class's share of the pixels."""
    scores, size = main_output(output).cpu().float(), settings["shape"][-2:]
    if list(scores.shape[2:]) != size:
        scores = functional.interpolate(scores, size, mode="bilinear")
    names, predictions = _class_names(settings, scores.shape[1]), []
    for mask in scores.argmax(1):
        shares = mask.flatten().bincount(minlength=len(names)).double() / mask.numel()
        areas = dict(zip(names, shares.tolist(), strict=True))
        predictions.append({"prediction": mask, "areas": areas})
    return predictions


def read_boxes(output: Any, settings: Settings) -> list[Prediction]:
    """A box is its left, top, right and bottom, in the image's own pixels."""
    predictions = []
    for found in output:
        labels, scores, boxes = (found[key].tolist() for key in ("labels", "scores", "boxes"))
        names = _class_names(settings, max(labels, default=0) + 1)
        listed = [
            {"class": names[label], "score": score, "box": box}
            for label, score, box in zip(labels, scores, boxes, strict=True)
        ]
        predictions.append({"prediction": listed})
    return predictions


def read_transcripts(output: Any, settings: Settings) -> list[Prediction]:
    """The likeliest character of each frame, without repeats and blanks."""
    predictions = []
    for path, frames in zip(output[0].argmax(2), output[1], strict=True):
        numbers = path[:frames].unique_consecutive().tolist()
        heard = "".join(settings["alphabet"][number - 1] for number in numbers if number)
        predictions.append({"prediction": " ".join(heard.split())})
    return predictions
