"""A `transformers` model, or an adapter on one, as the folder that those libraries load."""

import base64
import json
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from endpoint_functions.common.errors import require
from endpoint_functions.data.text.tokenizers import START
from endpoint_functions.models.four_bits import is_quantized
from endpoint_functions.wire.messages import Json
from orchestrator.results.export.network import Network, Pairs
from orchestrator.results.frozen_base import stored_model
from orchestrator.results.model_building import own_copy
from orchestrator.results.standalone.networks import load_adapter, load_hugging_face
from orchestrator.results.stored_objective import stored_objective

_PEFT_TASKS = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}
_GENERATION = """\
{imports}

tokenizer = AutoTokenizer.from_pretrained(".")
model = {loader}.from_pretrained("."{options})
prompt = {prompt}
tokens = model.generate(**prompt, max_new_tokens=20)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))"""


def forms(model: Any, info: Json) -> list[Callable[[Any, Json, Path], Network]]:
    """The ways to save it, the smallest first. A user's subclass needs its code, and has none."""
    network = model.get_base_model() if _is_adapted(model) else model
    if not type(network).__module__.startswith("transformers.models."):
        return []
    base = _base_to_name(model, info) if _is_adapted(model) else None
    return [partial(_save, base=base), _save] if base else [_save]


def _is_adapted(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def save_tokenizer_file(schema: Json, folder: Path) -> None:
    if definition := schema.get("tokenizer", {}).get("definition"):
        (folder / "tokenizer.json").write_bytes(zlib.decompress(base64.b64decode(definition)))


def _save(model: Any, info: Json, folder: Path, base: str | None = None) -> Network:
    """As an adapter on the `base`, or else whole."""
    schema = info["schema"]
    network = model.get_base_model() if _is_adapted(model) else model
    loader = _loader(network)
    libraries: tuple[str, ...] = ("transformers",)
    files = "a Hugging Face model"
    is_seq2seq = loader == "AutoModelForSeq2SeqLM"
    imports = f"from transformers import AutoTokenizer, {loader}"
    settings: Json = {}
    options = ""
    if base:
        model.save_pretrained(folder)
        changes = {"base_model_name_or_path": base, "task_type": _PEFT_TASKS.get(loader)}
        _amend(folder / "adapter_config.json", changes)
        libraries, files = (*libraries, "peft"), "a peft adapter, which needs its base"
        # transformers' own loader leaves parts of some adapters out.
        loader = loader.replace("Auto", "AutoPeft") if loader in _PEFT_TASKS else "AutoPeftModel"
        imports = f"from peft import {loader}\nfrom transformers import AutoTokenizer"
        if is_quantized(stored_model(info)):
            dtype = schema.get("weights_dtype", "float32")
            settings["quantization"] = packing = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_compute_dtype": dtype,
            }
            libraries, imports = (*libraries, "bitsandbytes"), f"{imports}, BitsAndBytesConfig"
            options = f", dtype={dtype!r}, quantization_config=BitsAndBytesConfig(**{packing})"
    else:
        whole: Any = own_copy(model).float() if _is_adapted(model) else model  # or merging rounds
        if _is_adapted(model):
            whole = whole.merge_and_unload()
            head, table = whole.get_output_embeddings(), whole.get_input_embeddings()
            if head is not None and head.weight is not table.weight:  # one was trained apart
                whole.config.tie_word_embeddings = False
        whole.save_pretrained(folder)
        _amend(folder / "config.json", _for_use(network.config, schema))
    if network.can_generate():
        network.generation_config.save_pretrained(folder)
        _amend(folder / "generation_config.json", {"use_cache": True} | _stops(network, schema))
    generation = None
    if (folder / "tokenizer.json").exists():
        _save_tokenizer(network.config, schema, folder)
        if network.can_generate():
            generation = _GENERATION.format(
                imports=imports, loader=loader, options=options, prompt=_prompt(info)
            )
    load, trial = load_adapter if base else load_hugging_face, partial(_on_tokens, model, schema)
    settings["loader"] = loader
    return Network(load, trial, files, libraries, settings, "int64", generation, is_seq2seq)


def _on_tokens(model: Any, schema: Json, loaded: Any) -> Pairs:
    is_alike = {own.dtype for own in loaded.parameters()} == {o.dtype for o in model.parameters()}
    if getattr(loaded, "is_quantized", False):
        loaded.dequantize()
    if not is_alike:
        is_float = all(own.dtype == torch.float32 for own in model.parameters())
        model, loaded = model if is_float else own_copy(model).float(), loaded.float()
    known = (
        schema.get("tokenizer", {}).get("vocabulary") or model.config.get_text_config().vocab_size
    )
    tokens = torch.randint(known, (1, min(8, schema.get("context", 8))))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if model.config.is_encoder_decoder:
        if isinstance(end := model.config.eos_token_id, int):  # where their classifiers read
            tokens[0, -1] = end
        inputs["decoder_input_ids"] = tokens
    theirs, own = (
        each(**{name: value.to(each.device) for name, value in inputs.items()}, return_dict=True)[0]
        for each in (loaded, model)
    )
    return [(theirs, own)]


def _loader(network: Any) -> str:
    """The class of `transformers` that loads it. Only the automatic ones find an adapter's base."""
    library = require("transformers", "text")
    for loader in (*_PEFT_TASKS, "AutoModelForMaskedLM", "AutoModelForSequenceClassification"):
        known = getattr(library, loader)._model_mapping
        if known.get(type(network.config), None) is type(network):
            return loader
    return type(network).__name__


def _base_to_name(model: Any, info: Json) -> str | None:
    """The published base of a language model's adapter. Any other adapter is merged."""
    if stored_objective(info).target != "tokens":
        return None
    named = stored_model(info)
    if named is None:
        return str(model.active_peft_config.base_model_name_or_path or "") or None
    if not named.pretrained or named.options.keys() - {"lora", "dtype", "quantize"}:
        return None
    if getattr(model.config, "is_decoder", False) and not info["schema"]["config"]["is_decoder"]:
        return None  # its published config would let it look ahead
    place = Path(named.name).expanduser()
    return str(place.resolve()) if place.is_dir() else named.name


def _for_use(config: Any, schema: Json) -> Json:
    changes: Json = {"use_cache": True}
    if "classes" in schema and len(schema["classes"]) == config.num_labels:
        changes["id2label"] = dict(enumerate(schema["classes"]))
        changes["label2id"] = {name: number for number, name in enumerate(schema["classes"])}
    return changes


def _stops(network: Any, schema: Json) -> Json:
    """Instruction tuning taught the model to end with this token. Its base may know others."""
    if "dialogue" not in schema:
        return {}
    end, known = schema["tokenizer"].get("end", START), network.generation_config.eos_token_id
    others = [each for each in known if each != end] if isinstance(known, list) else []
    return {"eos_token_id": [end, *others] if others else end}


def _prompt(info: Json) -> str:
    """Python for a prompt that is laid out as the training's were."""
    sources = (text for key, text in info["settings"].items() if key.endswith(": data"))
    if not any("messages=" in text for text in sources):
        return 'tokenizer("Some text", return_tensors="pt")'
    if not info["schema"]["tokenizer"].get("template"):
        return 'tokenizer("user: Some text\\nassistant:", return_tensors="pt")'
    return (
        'tokenizer.apply_chat_template(\n    [{"role": "user", "content": "Some text"}], '
        'add_generation_prompt=True, return_tensors="pt"\n)'
    )


def _save_tokenizer(config: Any, schema: Json, folder: Path) -> None:
    """From the definition in the run, which is what the sites used."""
    library, agreed = require("transformers", "text"), schema["tokenizer"]
    named = {key: text for key, text in agreed.get("named", {}).items() if key.endswith("_token")}
    tokenizer = library.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **named
    )
    numbers = {
        "pad_token": agreed["pad"],
        "mask_token": agreed["mask"],
        "eos_token": agreed.get("end", getattr(config, "eos_token_id", None)),
        "bos_token": getattr(config, "bos_token_id", None),
    }
    for role, number in numbers.items():
        if isinstance(number, int) and number in agreed["special"]:
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(number))
    tokenizer.chat_template = agreed.get("template")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)


def _amend(file: Path, changes: Json) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2))
