"""From a dialogue to tokens, with labels on the answers only."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from endpoint_functions.common.errors import FedspanError, require
from endpoint_functions.data.preprocessor import Json
from endpoint_functions.data.text.tokenizers import START, built_in_numbers, unpacked

IGNORED = -100
ANSWERING = ("assistant", "response")
REASONING = ("reasoning_content", "thinking")

# Messages as chat templates take them. Instruction data has the roles "prompt" and "response".
# Two keys are not for templates: "weight", and on the first message the "tools" on offer.
Dialogue = list[dict[str, Any]]


class Row(NamedTuple):
    tokens: list[int]
    labels: list[int]  # as Hugging Face models take them: not yet shifted


class ChatTokenizer:
    """Lays out dialogues for one model. A `DialogueEncoder` owns it.

    A prompt and its response follow each other with nothing between. A chat goes through the
    tokenizer's template, or without one is written as lines of "role: content".
    """

    def __init__(self, agreed: Json, definition: str | None) -> None:
        self._agreed, self._definition = agreed, definition
        self.end: int = agreed.get("end", START)
        self._numbers: Callable[[str], list[int]]
        if definition is None:
            self._numbers, self._before, self._after = built_in_numbers(agreed), [START], []
            return
        self._backend = backend = unpacked(definition)
        self._numbers = lambda text: backend.encode(text, add_special_tokens=False).ids
        # What the tokenizer puts around any text.
        example = backend.encode("a")
        own = [place for place, added in enumerate(example.special_tokens_mask) if not added]
        self._before, self._after = example.ids[: own[0]], example.ids[own[-1] + 1 :]

    def decoder_rows(self, dialogue: Dialogue) -> list[Row]:
        """For a model that continues its input."""
        if self._has_template(dialogue):
            return [self._marked(text, spans) for text, spans in self._templated(dialogue)]
        row = Row(list(self._before), [IGNORED] * len(self._before))
        for prompt, answer, is_learned in plain_turns(dialogue[: answers(dialogue)[-1] + 1]):
            # Apart, so that the prompt has the tokens that it has when the model is asked.
            asked, answered = self._numbers(prompt), [*self._numbers(answer), self.end]
            row.tokens.extend(asked + answered)
            row.labels.extend([IGNORED] * len(asked))
            row.labels.extend(answered if is_learned else [IGNORED] * len(answered))
        return [row]

    def encoder_decoder_rows(self, dialogue: Dialogue) -> Iterator[Row]:
        """A row for each answer, whose tokens are all that came before it."""
        for place in answers(dialogue):
            if self._has_template(dialogue):
                source = self._numbers(self._render(dialogue[:place], ask=True))
            else:
                turns = plain_turns(dialogue[: place + 1])
                earlier = "".join(f"{prompt}{answer}\n" for prompt, answer, _ in turns[:-1])
                source = self._before + self._numbers(earlier + turns[-1][0]) + self._after
            start = [number for number in self._before if number != self.end]
            yield Row(source, [*start, *self._numbers(_plain(dialogue[place])), self.end])

    def _has_template(self, dialogue: Dialogue) -> bool:
        return bool(self._agreed.get("template")) and dialogue[0]["role"] != "prompt"

    def _templated(self, chat: Dialogue) -> list[tuple[str, list[range]]]:
        """Texts, with the spans of their answers.

        There is one, unless the template rewrites earlier turns, as some drop their reasoning.
        """
        texts: list[tuple[str, list[range]]] = []
        end = self._backend.id_to_token(self.end)
        for place in answers(chat):
            asked, text = self._render(chat[:place], ask=True), self._render(chat[: place + 1])
            start = len(commonprefix([asked, text]))  # noqa: RUF071 - these are no paths
            content = chat[place]["content"].strip()
            if content and not (asked and text.startswith(asked)):
                start = text.rfind(content)
            if any(call["name"] not in text[start:] for call in _calls(chat[place])):
                raise FedspanError(
                    "the tokenizer's chat template leaves out a tool call. Choose a model that "
                    "calls tools, or name a tokenizer with another template."
                )
            if not 0 <= start < len(text):
                raise FedspanError(
                    "the tokenizer's chat template leaves out or alters an answer. Correct it."
                )
            stop = text.rfind(end, start)
            span = range(start, len(text) if stop < 0 else stop + len(end))
            earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            texts.append((text[: span.stop], [*earlier, span]))
        return texts

    def _marked(self, text: str, spans: list[range]) -> Row:
        """Tokenized whole, as `apply_chat_template` does it."""
        found = self._backend.encode(text, add_special_tokens=False)
        row = Row(list(found.ids), [])
        for number, (start, stop) in zip(found.ids, found.offsets, strict=True):
            is_answer = any(start in span or start < span.start < stop for span in spans)
            # Where the template goes on without end-of-text, the model still learns to stop.
            is_unended = bool(row.labels) and row.labels[-1] not in (IGNORED, self.end)
            row.labels.append(number if is_answer else self.end if is_unended else IGNORED)
        if row.tokens[-1] != self.end:
            row.tokens.append(self.end)
            row.labels.append(self.end)
        return row

    def _render(self, messages: Dialogue, ask: bool = False) -> str:
        if not messages:
            return ""
        renderer, tools = self._renderer, messages[0].get("tools")
        shown = [{k: v for k, v in m.items() if k not in ("weight", "tools")} for m in messages]
        try:
            return str(
                renderer.apply_chat_template(
                    shown, tools=tools, tokenize=False, add_generation_prompt=ask
                )
            )
        except (require("jinja2", "text").TemplateError, TypeError) as error:
            raise FedspanError(
                f"the tokenizer's chat template refuses it ({error}). Correct it."
            ) from None

    @cached_property
    def _renderer(self) -> Any:
        assert self._definition is not None
        return require("transformers", "text").PreTrainedTokenizerFast(
            tokenizer_object=unpacked(self._definition),
            chat_template=self._agreed["template"],
            **{
                name: text
                for name, text in self._agreed["named"].items()
                if name.endswith("_token")
            },
        )


def plain_turns(dialogue: Dialogue) -> list[tuple[str, str, bool]]:
    """The text that leads to each answer from the last one, the answer, and if it is learned."""
    if dialogue[0]["role"] == "prompt":
        return [(dialogue[0]["content"], dialogue[1]["content"], True)]
    turns, tools = [], dialogue[0].get("tools")
    lines = f"tools: {_json([tool['function'] for tool in tools])}\n" if tools else ""
    for message in dialogue:
        if message["role"] in ANSWERING:
            turns.append((f"{lines}assistant:", f" {_plain(message)}", bool(answers([message]))))
            lines = ""
        else:
            name = f" ({message['name']})" if message.get("name") else ""
            lines += f"{message['role']}{name}: {_plain(message)}\n"
    return turns


def _plain(message: dict[str, Any]) -> str:
    texts = [message.get(key) for key in (*REASONING, "content")]
    return "\n".join(filter(None, [*texts, *map(_json, _calls(message))]))


def _calls(message: dict[str, Any]) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def answers(dialogue: Dialogue) -> list[int]:
    """The places of the messages that are learned."""
    return [
        place
        for place, message in enumerate(dialogue)
        if message["role"] in ANSWERING and message.get("weight", 1)
    ]
