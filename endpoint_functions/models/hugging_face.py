"""Text models of `transformers`: "OWNER/NAME", a folder, a config file, or "transformers/TYPE".

The config and the tokenizer go into the schema, so only the orchestrator needs the model's files,
and a finished run loads without them.
"""

import itertools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from endpoint_functions.common.errors import FedspanError, did_you_mean, require
from endpoint_functions.data.text.tokenizers import START, published
from endpoint_functions.models.base import Family, Model
from endpoint_functions.objectives import Objective
from endpoint_functions.objectives.language import Masked, text_config

_TYPE = "transformers/"
_MODELS_FOR = {
    "CausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "Seq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}
_LOADING_ERRORS = (OSError, ValueError, RuntimeError)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class HuggingFace(Family):
    def names(self) -> Collection[str]:
        return ()

    def claims(self, name: str) -> bool:
        return "/" in name or name.endswith(".json") or Path(name, "config.json").is_file()

    def as_frozen_base(self, model: Model) -> Model:
        if not model.pretrained:
            return model
        return Model(model.name, True, **{"dtype": "auto", **model.options})

    def needs(self, model: Model) -> dict[str, Any]:
        config = _config(model)
        schema: dict[str, Any] = {"config": json.loads(config.to_json_string(use_diff=False))}
        schema["family"] = "hugging_face"
        schema["pretrained_tokens"] = model.pretrained  # Run.load builds without `pretrained`
        # Without this key a run is in float32, whatever its config says.
        if "dtype" in model.options and schema["config"].get("dtype") in ("bfloat16", "float16"):
            schema["weights_dtype"] = schema["config"]["dtype"]
        if _has_files(model) and (tokenizer := published(_location(model), _revision(model))):
            schema["tokenizer"] = tokenizer
        wanted = {"schema": schema, "tokens": True, "pretrained": model.pretrained}
        return wanted | {"encoder_decoder": config.is_encoder_decoder} | context_of(config)

    def build(self, model: Model, schema: dict[str, Any], objective: Objective) -> nn.Module:
        library = require("transformers", "text")
        config = _config_from(schema["config"])
        task = _task(schema, objective, config)
        _fit_tokens(config, schema, model)
        if task == "SequenceClassification":
            config.id2label = dict(enumerate(schema.get("classes") or ()))
            config.num_labels = schema["outputs"]
            config.label2id = {name: number for number, name in config.id2label.items()}
        if task == "CausalLM" and hasattr(config, "is_decoder"):
            config.is_decoder = True  # or BERT would see the token that it is to predict
        config.use_cache = config.get_text_config().use_cache = False
        kind = getattr(library, f"AutoModelFor{task}")
        if type(config) not in getattr(library, _MODELS_FOR[task]):
            raise FedspanError(
                f"transformers has no {task} model of the type {config.model_type}. "
                "Choose another model or objective."
            )
        network: Any
        dtype = _DTYPES[schema.get("weights_dtype", "float32")]
        # A checkpoint's own classifier is for other classes, and must not be loaded.
        has_a_head = any(task in name for name in config.architectures or [task])
        is_head_replaced = model.pretrained and task == "SequenceClassification" and has_a_head
        if model.pretrained and not is_head_replaced:
            network = _pretrained(kind, model, dtype, config=config)
        else:
            network = _fresh(kind, model, dtype, config)
        if is_head_replaced:
            trained = _pretrained(kind, model, dtype, config=config, ignore_mismatched_sizes=True)
            network.base_model.load_state_dict(trained.base_model.state_dict(), assign=True)
        result: nn.Module = network
        return result

    def head(self, network: nn.Module, objective: Objective) -> list[str]:
        if objective.target == "tokens":
            return []
        parts = [(n, m) for n, m in network.named_children() if m is not network.base_model]
        return [name for name, part in parts if list(part.parameters())]

    def stage(self, model: Model) -> None:
        self.needs(model)
        _pretrained(require("transformers", "text").AutoModel, model, "auto")


def _location(model: Model) -> str:
    return str(Path(model.name).expanduser()) if model.name.startswith("~") else model.name


def _has_files(model: Model) -> bool:
    return not (model.name.startswith(_TYPE) or model.name.endswith(".json"))


def _revision(model: Model) -> str | None:
    return model.options.get("revision")


def _config_options(model: Model) -> dict[str, Any]:
    options = dict(model.options)
    if (revision := options.pop("revision", None)) is not None:
        if not isinstance(revision, str):
            raise FedspanError(f"revision is a commit, tag or branch as text, not {revision!r}.")
        if not _has_files(model) or Path(_location(model)).is_dir():
            raise FedspanError(f"{model.name} is not on the Hub, so it has no revision to pin.")
    options.pop("quantize", None)
    if options.get("dtype") == "auto":
        del options["dtype"]
    if options.get("dtype", "float32") not in list(_DTYPES):
        raise FedspanError(
            f"dtype is {', '.join(map(repr, _DTYPES))} or 'auto' for the checkpoint's own, not "
            f"{options['dtype']!r}."
        )
    return options


def _config(model: Model) -> Any:
    library, options = require("transformers", "text"), _config_options(model)
    if model.name.startswith(_TYPE):
        kind = model.name.removeprefix(_TYPE)
        if kind not in library.CONFIG_MAPPING:
            hint = did_you_mean(kind, library.CONFIG_MAPPING.keys())
            raise FedspanError(f"transformers has no model type {kind!r}.{hint}")
        try:
            config = library.AutoConfig.for_model(kind)
        except Exception as error:
            raise FedspanError(f"{model.name} has no default config. Name a config file") from error
    else:
        try:
            config = library.AutoConfig.from_pretrained(
                _location(model), revision=_revision(model), trust_remote_code=False
            )
        except _LOADING_ERRORS as error:
            raise _unavailable(model, "config", error) from error
    for name in options:
        if not hasattr(config, name):
            hint = did_you_mean(name, config.to_dict())
            raise FedspanError(f"the config of {model.name} has no option {name!r}.{hint}")
    # Made anew, because a config derives some sizes from others.
    written = {} if model.name.startswith(_TYPE) else config.to_dict()
    try:
        return type(config)(**written | options)
    except Exception as error:  # its validation errors have no other common base
        raise FedspanError(f"the options of {model!r} do not make a model: {error}") from error


def _config_from(written: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes a tag for it."""

    def untagged(entry: dict[str, Any]) -> Any:
        if entry.keys() == {"__float__"}:
            return float(entry["__float__"])
        # DBRX's parts write these two at their defaults, and refuse to read them.
        return {
            k: v for k, v in entry.items() if v or k not in ("_name_or_path", "output_attentions")
        }

    options = json.loads(json.dumps(written), object_hook=untagged)
    return require("transformers", "text").AutoConfig.for_model(**options)


def _task(schema: dict[str, Any], objective: Objective, config: Any) -> str:
    if isinstance(objective, Masked):
        return "MaskedLM"
    if objective.target == "tokens":
        # BART's decoder also runs alone, and does so unless the data has prompts.
        has_decoder = type(config) in require("transformers", "text").MODEL_FOR_CAUSAL_LM_MAPPING
        if not config.is_encoder_decoder or (has_decoder and "dialogue" not in schema):
            return "CausalLM"
        if "dialogue" not in schema and not schema.get("given"):
            raise FedspanError(
                f"{config.model_type} turns one text into another. Name both columns of a table: "
                "Data(prompt=..., response=...)."
            )
        return "Seq2SeqLM"
    if "outputs" not in schema or not ("context" in schema or schema.get("given")):
        raise FedspanError(
            "a Hugging Face model reads text. To classify it, name its column with "
            'Data(text=...). For a language model, use objective="causal_lm" or "masked_lm".'
        )
    return "SequenceClassification"


def _fit_tokens(config: Any, schema: dict[str, Any], model: Model) -> None:
    tokenizer = schema.get("tokenizer")
    if tokenizer is None:
        return
    text = config.get_text_config()  # a model that also takes images keeps it apart
    if not schema.get("pretrained_tokens") and tokenizer["kind"] != "model":
        text.vocab_size = max(tokenizer["vocabulary"], model.options.get("vocab_size", 0))
        end = tokenizer.get("end", START) if "dialogue" in schema else None
        numbers = {"bos_token_id": None, "eos_token_id": end, "pad_token_id": tokenizer["pad"]}
        if config.is_encoder_decoder:
            numbers |= {"decoder_start_token_id": tokenizer["pad"], "forced_eos_token_id": None}
        for part, (name, number) in itertools.product((config, text), numbers.items()):
            try:
                setattr(part, name, number)
            except Exception:  # a few insist on a number, with errors of no other common base
                setattr(part, name, tokenizer["pad"])
    if tokenizer["vocabulary"] > text.vocab_size:
        raise FedspanError(
            f"the text has {tokenizer['vocabulary']:,} different tokens, but {model!r} knows "
            f"{text.vocab_size:,}. Use the model's own tokenizer and vocab_size."
        )
    for part in (config, text):
        if getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = tokenizer["pad"]
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id


def _fresh(kind: Any, model: Model, dtype: torch.dtype, config: Any) -> Any:
    try:
        network = kind.from_config(config, dtype=dtype)
    except Exception as error:  # some types' defaults are incomplete, in any way
        raise FedspanError(f"the options of {model!r} do not make a model: {error}") from error
    # Some layers overflow in half precision, and only `from_pretrained` keeps them in float32.
    kept = [*(network._keep_in_fp32_modules_strict or ())]
    kept += (network._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.dtype == dtype and any(re.search(part.replace("*", ".*"), name) for part in kept):
            tensor.data = tensor.data.float()
    return network


def _pretrained(kind: Any, model: Model, dtype: torch.dtype | str, **options: Any) -> Any:
    if not _has_files(model):
        raise FedspanError(
            f"{model.name} is a config, which has no weights. Leave out pretrained=True, or name "
            "a model such as distilbert/distilgpt2, or its folder."
        )
    try:
        return kind.from_pretrained(
            _location(model),
            dtype=dtype,
            revision=_revision(model),
            trust_remote_code=False,
            **options,
        )
    except _LOADING_ERRORS as error:
        raise _unavailable(model, "weights", error) from error


def _unavailable(model: Model, what: str, error: Exception) -> FedspanError:
    fetch = f"fedspan data stage --model {model.name}"
    if revision := _revision(model):
        fetch = f"hf download {model.name} --revision {revision}"
    return FedspanError(
        f"cannot load the {what} of {model!r} ({error}). Check the name or path, and the options. "
        f"Without a network, run `{fetch}` where there is one, "
        "and copy the Hugging Face cache if the disk is not shared."
    )


def needs_of_module(module: object) -> dict[str, Any]:
    """A user's own module asks nothing of the data, unless it is a Hugging Face text model."""
    config = getattr(module, "config", None)
    if not hasattr(text_config(config), "vocab_size"):
        return {}
    name = getattr(config, "name_or_path", "")
    return {
        "tokens": True,
        "pretrained": bool(name),
        "tokenizer_of": name,
        "encoder_decoder": getattr(config, "is_encoder_decoder", False),
        **context_of(config),
    }


def context_of(config: Any) -> dict[str, int]:
    """How many tokens the model reads at once, if it has a limit."""
    positions = getattr(text_config(config), "max_position_embeddings", None) or 0
    # These number their positions from after the padding token's number.
    offset = getattr(config, "model_type", "").endswith(
        ("roberta", "camembert", "mpnet", "longformer")
    )
    return {"context": positions - 2 * offset} if positions > 0 else {}
