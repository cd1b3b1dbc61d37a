"""`Run.export`: a folder from which someone without fedspan can use the model.

It holds the network (`network`, `hugging_face`), `preprocessing.json`, a `predict.py` that joins
the two (`script`, from the parts in `results.standalone`), and a card (`card`).
"""

import filecmp
import glob
import json
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from torch import nn

from endpoint_functions.common.errors import FedspanError
from orchestrator.results.export import hugging_face, network
from orchestrator.results.export.card import card
from orchestrator.results.export.inputs import inputs_of
from orchestrator.results.export.network import BY_HAND, Network, difference
from orchestrator.results.export.script import script
from orchestrator.results.predicting import evaluating
from orchestrator.results.reading import reader_of, settings_of
from orchestrator.storage.contents import Results

_TEXTS = ["README.md", "preprocessing.json", "predict.py"]


def export(model: nn.Module, results: Results, client: str | None, folder: Path) -> None:
    """The folder appears whole or not at all. Only this very export may be there already."""
    in_use = FedspanError(f"{folder} is not empty, and would be overwritten. Choose a new folder")
    again = all((folder / name).is_file() for name in _TEXTS)
    if folder.exists() and not again and (not folder.is_dir() or any(folder.iterdir())):
        raise in_use
    draft = folder.with_name(f".{folder.name}-{secrets.token_hex(4)}")
    try:
        for killed in folder.parent.glob(f".{glob.escape(folder.name)}-{'[0-9a-f]' * 8}"):
            with suppress(OSError):  # renamed first, so that a live export to here fails whole
                shutil.rmtree(killed.rename(draft))
        with evaluating(model):
            _write_proven(model, results, client, draft)
        # The card names the run, the round and the client, so equal texts mean the same model.
        if again and filecmp.cmpfiles(draft, folder, _TEXTS, shallow=False)[0] != _TEXTS:
            raise in_use
        if folder.exists():  # it may be a shell's working directory, so it stays
            for file in list(draft.iterdir()):
                file.rename(folder / file.name)
        else:
            draft.rename(folder)
    except OSError as error:
        raise FedspanError(
            f"cannot write to {folder} ({error.strerror or error}). Choose another folder"
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_proven(model: nn.Module, results: Results, client: str | None, folder: Path) -> None:
    """In the first form that gives the model's outputs when it is loaded again."""
    info = dict(results.info)
    for save in hugging_face.forms(model, info) or [network.save]:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        hugging_face.save_tokenizer_file(info["schema"], folder)
        saved = save(model, info, folder)
        _write_beside(saved, results, client, folder)
        if not (fault := difference(saved, folder)):
            return
    raise FedspanError(f"the export would not be this model: loaded again, {fault}. {BY_HAND}")


def _write_beside(network: Network, results: Results, client: str | None, folder: Path) -> None:
    info = dict(results.info)
    inputs, read = inputs_of(info["schema"]), reader_of(info)
    settings = settings_of(info) | network.settings
    settings.pop("config", None)  # config.json has it
    if "tokenizer" in settings:  # and tokenizer.json this
        settings["tokenizer"] = dict(settings["tokenizer"], definition=None)
    texts = {
        "preprocessing.json": json.dumps(settings, indent=1),
        "predict.py": script(inputs, network, read),
        "README.md": card(results, client, inputs, network, read),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    for file in filter(Path.is_file, folder.rglob("*")):  # safetensors writes for its owner alone
        shutil.copymode(folder / "README.md", file)
