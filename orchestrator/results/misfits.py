"""Why a trained model's encoders cannot take the sites' data, if they cannot.

Each function takes one side of the sites' merged summary, and gives a reason or None.
"""

from endpoint_functions import models
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.audio.spectrograms import HOP
from endpoint_functions.data.preprocessor import Preprocessor, encoder_type
from endpoint_functions.data.tables.encoders import TableEncoder
from endpoint_functions.data.targets.encoders import NameEncoder, agreed_classes
from endpoint_functions.wire.messages import Json
from orchestrator.results.origin import Origin


def targets_misfit(kept: Preprocessor, total: Json | None) -> str | None:
    encoder, schema = kept.targets, kept.schema
    if (encoder and encoder.kind) != (total and _kind(total)):
        return "the objective has other targets than the model was trained on"
    if encoder is None or total is None:
        return None
    if isinstance(encoder, NameEncoder):
        try:
            encoder.refuse_unknown(agreed_classes(total, fewest=0))
        except FedspanError:
            return "the sites have classes that the model was not trained on"
    elif encoder.kind == "masks":
        known = {*schema["mask_values"], schema["mask_ignore"]}
        if not known.issuperset(map(int, total["most"]["values"])):
            return "the sites' masks have values that the model was not trained on"
    elif encoder.kind == "transcripts":
        if not set(total["most"]) <= set(schema["alphabet"]):
            return "the sites' transcripts have characters that the model was not trained on"
    elif _anew(total)["outputs"] != schema["outputs"]:
        return "the sites have another number of targets than the model was trained on"
    return None


def inputs_misfit(origin: Origin, total: Json) -> str | None:
    schema, kind = origin.schema, _kind(total)
    kept_kind = Preprocessor(schema).inputs.kind
    if kind != kept_kind and (kind, kept_kind) != ("arrays", "images"):
        return "the sites have another kind of data than the model was trained on"
    check = _CHECKS.get(kind)
    difference = check(origin, total) if check else None
    return difference and f"the sites' data differs from the model's in {difference}"


def unseen_categories(kept: Preprocessor, total: Json) -> list[str]:
    """The columns that have a category for which the model has no input."""
    if _kind(total) != "table":
        return []
    encoder = kept.encoder(TableEncoder)
    return [
        column
        for column in encoder.categories
        if any(encoder.place(column, name) < 0 for name in total["most"].get(column, ()) if name)
    ]


def _columns(origin: Origin, total: Json) -> str | None:
    """A column that every site leaves blank fits either kind, and one with no input may go."""
    numbers, categories = set(origin.schema["columns"]), origin.schema["categories"]
    found, kinds = {*total["moments"], *total["most"]}, total["same"].get("column", {})
    unused = {name for name, known in categories.items() if not known}
    different = found ^ {*numbers, *categories}
    different |= {name for name, kind in kinds.items() if (kind == "text") != (name in categories)}
    different -= unused - found
    return f"the column {min(different)!r}" if different else None


def _sizes(origin: Origin, total: Json) -> str | None:
    anew = _anew(total)
    same = all(anew[key] == origin.schema[key] for key in ("shape", "outputs") if key in anew)
    return None if same else "its shape"


def _image_size(origin: Origin, total: Json) -> str | None:
    """Images are resized to the model's size, unless `Data` asks for another."""
    if not total["same"].get("size"):
        return None
    asked = _anew(total, models.needs(origin.named))["shape"][1:]
    return None if asked == origin.schema["shape"][1:] else "the size that Data asks for"


def _clip_length(origin: Origin, total: Json) -> str | None:
    longest = _anew(total)["audio"]["samples"]
    return None if longest <= origin.schema["audio"]["samples"] + HOP else "its longest clip"


def _tokenizer(origin: Origin, total: Json) -> str | None:
    """A vocabulary of words is the model's own, whichever words the sites have."""
    chosen, own = total["same"]["tokenizer"], origin.schema.get("tokenizer", {})
    if chosen["kind"] == "default":
        return None
    if "digest" in chosen:
        return None if chosen["digest"] == own.get("digest") else "its tokenizer"
    return None if chosen["kind"] == own.get("kind") else "its tokenizer"


def _documents(origin: Origin, total: Json) -> str | None:
    how, same = origin.schema["text"], total["same"]
    if (how == "embeddings") != bool(same["embeddings"]):
        return "the use of word vectors"
    if how == "embeddings" and [same["features"]] != origin.schema["shape"]:
        return "the size of its word vectors"
    return _tokenizer(origin, total)


def _token_numbers(origin: Origin, total: Json) -> str | None:
    if total["most"]["token"] >= origin.schema["tokenizer"]["vocabulary"]:
        return "its largest token"
    return None if total["same"]["window"] <= origin.schema["context"] else "its window"


_CHECKS = {
    "table": _columns,
    "arrays": _sizes,
    "episodes": _sizes,
    "images": _image_size,
    "scenes": _image_size,
    "clips": _clip_length,
    "documents": _documents,
    "passages": _tokenizer,
    "dialogues": _tokenizer,
    "tokens": _token_numbers,
}


def _kind(total: Json) -> str:
    return str(total["same"]["kind of data"])


def _anew(total: Json, needs: Json | None = None) -> Json:
    return encoder_type(_kind(total)).agree(total, needs or {}).to_schema()
