"""A `transformers` model, or an adapter on one, as the folder that those libraries load."""

import base64
import json
import sys
import zlib
from pathlib import Path
from typing import Any

from torch import nn

from endpoint_functions.common.errors import require
from endpoint_functions.data.text.tokenizers import START
from endpoint_functions.wire.messages import Json
from orchestrator.results.export.network import Network
from orchestrator.results.frozen_base import stored_model
from orchestrator.results.model_building import own_copy
from orchestrator.results.standalone.networks import load_hugging_face
from orchestrator.results.stored_objective import stored_objective

_PEFT_TASKS = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}
_GENERATION = """\
from transformers import AutoTokenizer, {loader}

tokenizer = AutoTokenizer.from_pretrained(".")
model = {loader}.from_pretrained(".")
prompt = {prompt}
tokens = model.generate(**prompt, max_new_tokens=20)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))"""


def is_theirs(model: Any) -> bool:
    """A subclass of the user's own would need its code, so it is traced like any module."""
    base = model.get_base_model() if _is_adapted(model) else model
    return type(base).__module__.startswith("transformers.models.")


def _is_adapted(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def save_tokenizer_file(schema: Json, folder: Path) -> None:
    if definition := schema.get("tokenizer", {}).get("definition"):
        (folder / "tokenizer.json").write_bytes(zlib.decompress(base64.b64decode(definition)))


def save(model: Any, info: Json, folder: Path) -> Network:
    schema = info["schema"]
    network = model.get_base_model() if _is_adapted(model) else model
    loader = _loader(network)
    libraries: tuple[str, ...] = ("transformers",)
    files = "a Hugging Face model"
    base = _base_to_name(model, info) if _is_adapted(model) else None
    if base:
        model.save_pretrained(folder)
        changes = {"base_model_name_or_path": base, "task_type": _PEFT_TASKS.get(loader)}
        _amend(folder / "adapter_config.json", changes)
        libraries, files = (*libraries, "peft"), "a peft adapter, which needs its base"
    else:
        whole: Any = own_copy(model).float() if _is_adapted(model) else model  # or merging rounds
        (whole.merge_and_unload() if _is_adapted(model) else whole).save_pretrained(folder)
        _amend(folder / "config.json", _for_use(network.config, schema))
    if network.can_generate():
        network.generation_config.save_pretrained(folder)
        _amend(folder / "generation_config.json", {"use_cache": True} | _end_of_text(schema))
    generation = None
    if (folder / "tokenizer.json").exists():
        _save_tokenizer(network.config, schema, folder)
        if network.can_generate():
            generation = _GENERATION.format(loader=loader, prompt=_prompt(info))
    settings = {"loader": loader}
    only_generates = loader == "AutoModelForSeq2SeqLM"
    return Network(
        load_hugging_face, files, libraries, settings, "int64", generation, only_generates
    )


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
    if not named.pretrained or named.options.keys() - {"lora", "dtype"}:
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


def _end_of_text(schema: Json) -> Json:
    """Instruction tuning taught the model to end with this token."""
    return {"eos_token_id": schema["tokenizer"].get("end", START)} if "dialogue" in schema else {}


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
