"""From raw samples to a model's inputs and targets, by the schema alone."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.names import import_by_name
from endpoint_functions.data.samples import Batch

Json = dict[str, Any]
E = TypeVar("E", bound="Encoder")

# Sites name a kind in their summaries, so these names are part of the protocol.
KINDS = {
    "given": "custom.dataset:UserDatasetEncoder",
    "arrays": "arrays.field:ArrayEncoder",
    "table": "tables.encoders:TableEncoder",
    "images": "images.encoders:ImageEncoder",
    "scenes": "images.encoders:DetectionImageEncoder",
    "boxes": "images.encoders:BoxEncoder",
    "masks": "images.encoders:MaskEncoder",
    "documents": "text.encoders:DocumentEncoder",
    "passages": "text.encoders:PassageEncoder",
    "tokens": "text.encoders:TokenEncoder",
    "dialogues": "text.dialogues:DialogueEncoder",
    "clips": "audio.encoders:ClipEncoder",
    "utterances": "audio.encoders:UtteranceEncoder",
    "transcripts": "audio.encoders:TranscriptEncoder",
    "episodes": "custom.environments:EpisodeEncoder",
    "classes": "targets.encoders:ClassEncoder",
    "values": "targets.encoders:ValueEncoder",
    "tags": "targets.encoders:TagEncoder",
    "survival": "targets.survival:SurvivalEncoder",
}

# Marks an encoder's attribute that comes from a file at the site, and is not in the schema.
AT_SITE = {"at_site": True}


@dataclass(frozen=True)
class Encoder(ABC):
    """The preprocessing of one kind of input or target.

    Its attributes are its keys of the schema. It opens no file and draws no random number, so the
    same raw samples give the same batch in training, evaluation and prediction.
    """

    kind: ClassVar[str]  # its name in `KINDS`

    @classmethod
    @abstractmethod
    def agree(cls, total: Json, needs: Json) -> "Encoder":
        """The encoder that suits all sites, from their merged summary.

        `needs` is what the model asks of the data, plus the objective's "target".
        """

    @abstractmethod
    def encode(self, raw: Any, /) -> Batch:
        """A batch on the CPU, from raw samples as this kind's `Field.read` gives them."""

    @classmethod
    def from_schema(cls: type[E], schema: Json) -> E:
        for key in cls._keys():
            if key.default is dataclasses.MISSING and key.name not in schema:
                raise FedspanError(
                    f"this data is of the kind {cls.kind!r}, but the model's preprocessing has no "
                    f"{key.name!r} for that. Give data of the kind that the model was trained on."
                )
        return cls(**{key.name: schema[key.name] for key in cls._keys() if key.name in schema})

    def to_schema(self) -> Json:
        """Its keys of the schema. An optional one is left out while it is None."""
        return {
            key.name: getattr(self, key.name)
            for key in self._keys()
            if getattr(self, key.name) is not None or key.default is not None
        }

    @classmethod
    def _keys(cls) -> list[dataclasses.Field[Any]]:
        return [key for key in dataclasses.fields(cls) if key.metadata != AT_SITE]


def encoder_type(kind: str) -> type[Encoder]:
    found: type[Encoder] = import_by_name(__package__, KINDS[kind])
    return found


@dataclass(frozen=True)
class Preprocessor:
    """A model's preprocessing: the typed view of the schema that is stored with its run.

    Sites agree on the schema once, before a model's first round. Whoever has it afterwards can
    encode new samples with the model's own classes, columns, scaling and tokens:

        batch = Preprocessor(run.schema).inputs.encode(raw_samples)
    """

    schema: Json

    @cached_property
    def inputs(self) -> Encoder:
        """The encoder of the inputs that the model was trained on.

        The schema does not tell arrays shaped like images from images. Both count as images here,
        which are scaled alike; a reader of arrays asks for `encoder(ArrayEncoder)`.
        """
        return self.encoder(encoder_type(_input_kind(self.schema)))

    @cached_property
    def targets(self) -> Encoder | None:
        """None where the inputs are the whole batch, as in running text or a user's Dataset."""
        kind = self.schema.get("target")
        if kind not in KINDS or self.schema.get("given"):
            return None
        return self.encoder(encoder_type(kind))

    def encoder(self, kind: type[E]) -> E:
        """The encoder for this kind of raw samples. It is an error if the model has none."""
        return kind.from_schema(self.schema)


def _input_kind(schema: Json) -> str:
    """A stored schema does not name its kind, but each kind has keys of its own."""
    if schema.get("given"):
        return "given"
    if schema.get("target") == "returns":
        return "episodes"
    if schema.get("target") == "boxes":
        return "scenes"
    if "columns" in schema:
        return "table"
    if "audio" in schema:
        return "clips" if "samples" in schema["audio"] else "utterances"
    if "dialogue" in schema:
        return "dialogues"
    if "text" in schema:
        return "documents"
    if "context" in schema:
        return "tokens" if schema["tokenizer"]["kind"] == "numbers" else "passages"
    shape = schema.get("shape", ())
    return "images" if len(shape) == 3 and shape[0] in (1, 3) else "arrays"
