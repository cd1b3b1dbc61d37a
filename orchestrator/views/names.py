"""Shortening names so that they can still be told apart."""

import functools
import itertools
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from orchestrator.support.formatting import printable

Letters = Sequence[str]
"""A name's characters, each with the marks that belong to it."""
SITE_WIDTH = 32
_LEAST_OF_A_WORD = 5


def site_names(names: Iterable[str]) -> Mapping[str, str]:
    """Each site's one short name. Give all the sites, also where a view shows only some.

    It does not depend on their order, so a check, a description and a run agree.
    """
    return _site_names(tuple(sorted(set(names))))


def key_of(short: Mapping[str, str], shown: Iterable[str]) -> dict[str, str]:
    """By short name, the full names of those sites that are shown under another."""
    return {short[name]: name for name in shown if short[name] != name}


def key_lines(short: Mapping[str, str], shown: Iterable[str]) -> list[str]:
    return [printable(f"{label} is {name!r}.") for label, name in key_of(short, shown).items()]


@functools.lru_cache(8)
def _site_names(names: tuple[str, ...]) -> dict[str, str]:
    words = {name: re.findall(r"[^\s,;_/()-]+", printable(name)) for name in names}
    sets = [set(own) for own in words.values()]
    texts = [
        _what_differs(words[name], sets) or name if cell_len(name) > SITE_WIDTH else name
        for name in names
    ]
    return dict(zip(names, short_names(texts, SITE_WIDTH), strict=True))


def _what_differs(words: list[str], others: Sequence[set[str]]) -> str:
    """A name without what all the names of its pattern say, such as "University Hospital of"."""
    own = set(words)
    alike = [other for other in others if 2 * len(own & other) >= len(own)]
    shared = own.intersection(*alike)
    if shared in (own, set()):
        return ""
    kept = [
        word
        for word, following in itertools.zip_longest(words, words[1:], fillvalue="")
        # "Ward 3" and "Block B" need their first word.
        if word not in shared or (following not in shared and re.fullmatch(r"\d+|\w", following))
    ]
    if cell_len(" ".join(kept)) > SITE_WIDTH and any(word[0].isupper() for word in kept):
        # Such words as "upon" and "für" go first.
        kept = [word for word in kept if len(word) > 4 or not (word.isalpha() and word.islower())]
    spelled = list(map(_letters, kept))
    for most in range(min(max(map(len, spelled)), SITE_WIDTH), _LEAST_OF_A_WORD, -1):
        cut = ("".join([*word[: most - 1], "…"] if len(word) > most else word) for word in spelled)
        if cell_len(text := " ".join(cut)) <= SITE_WIDTH:
            return text
    return " ".join(kept)


def short_names(names: Iterable[str], width: int) -> list[str]:
    """Each name in about `width` columns. Those that would still look alike get their position."""
    spelled = [_letters(" ".join(printable(name).split())) for name in names]
    shown = [_ends(letters, _room(letters, width)) for letters in spelled]
    alike: dict[str, list[int]] = {}
    for index, text in enumerate(shown):
        alike.setdefault(text, []).append(index)
    for group in alike.values():
        start = _shared_start([spelled[index] for index in group])
        for index in group if len(group) > 1 else ():
            shown[index] = _around(spelled[index], start, _room(spelled[index], width))
    counts = Counter(shown)
    return [text if counts[text] == 1 else numbered(text, n) for n, text in enumerate(shown)]


def wrapped(name: str, width: int) -> str:
    return textwrap.fill(name, max(1, _room(_letters(name), width)))


def numbered(name: str, index: int) -> str:
    return f"{name} #{index + 1}"


def _letters(name: str) -> Letters:
    letters: list[str] = []
    for character in unicodedata.normalize("NFC", name):
        if letters and unicodedata.category(character).startswith("M"):
            letters[-1] += character
        else:
            letters.append(character)
    return letters


def _room(letters: Letters, width: int) -> int:
    """How many of these letters fit. Chinese ones, for example, take two columns."""
    columns = sum(2 if unicodedata.east_asian_width(letter[0]) in "WF" else 1 for letter in letters)
    return width * len(letters) // max(columns, 1)


def _ends(letters: Letters, room: int) -> str:
    """The start and the last words, since names of one kind mostly differ at their end."""
    if len(letters) <= room:
        return "".join(letters)
    tail = letters[-(2 * room // 3) :]
    if " " in tail[: len(tail) // 2]:
        tail = tail[tail.index(" ") + 1 :]
    return "".join([*letters[: room - len(tail) - 1], "…", *tail])


def _shared_start(names: Sequence[Letters]) -> int:
    for position, letters in enumerate(zip(*names, strict=False)):
        if len(set(letters)) > 1:
            return position
    return min(map(len, names))


def _around(letters: Letters, position: int, room: int) -> str:
    if len(letters) <= room:
        return "".join(letters)
    start = max(0, position - room // 4)
    before = ["…"] if start else []
    after = ["…"] if start + room - 2 < len(letters) else []
    return "".join([*before, *letters[start : start + room - 2], *after])
