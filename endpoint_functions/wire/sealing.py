"""Messages between a researcher and a locked site, which the service can neither read nor change.

Each direction has its own key, from X25519 and HKDF. A message is one binary frame under the
Cobblestone AEAD, which draws a fresh salt for each, and is put into base64 once. The standard
library's base64 would take several times as long as the cipher.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Literal

import pybase64
from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from endpoint_functions.common.bounded_json import load_bounded
from endpoint_functions.common.errors import FedspanError
from endpoint_functions.common.keys import KeyPair

PROTOCOL = 2
"""Raise it when a request, an answer or the meaning of a study changes."""
MOST_SEALED_CHARACTERS = 12_000_000
MOST_JSON_BYTES = 2_000_000

Json = dict[str, Any]


class BrokenSealError(FedspanError):
    """A message is not what the holder of the other key sealed for this purpose."""


def key_for(own: KeyPair, peer: str, direction: Literal["to site", "to researcher"]) -> bytes:
    return own.agree(peer, f"protocol {PROTOCOL}, {direction}".encode())


def hash_of(sealed_request: str) -> bytes:
    """The context under which its answer is sealed."""
    return hashlib.sha256(sealed_request.encode()).digest()


def seal(message: Json, key: bytes, context: bytes = b"") -> str:
    attachments: list[bytes] = []
    text = json.dumps(_detached(message, attachments), separators=(",", ":")).encode()
    encryptor = Cobblestone256Encryptor(key, context)
    sealed = []
    for part in (text, *attachments):
        sealed += [encryptor.update(len(part).to_bytes(4, "big")), encryptor.update(part)]
    return pybase64.b64encode_as_string(b"".join([*sealed, encryptor.finalize()]))


def authenticate(sealed: object, key: bytes, context: bytes = b"") -> bytes:
    """The frame, of which nothing has been parsed."""
    if not isinstance(sealed, str) or len(sealed) > MOST_SEALED_CHARACTERS:
        raise BrokenSealError("it is not a sealed message, or is too long for one")
    decryptor = Cobblestone256Decryptor(key, context)
    try:
        raw = pybase64.b64decode(sealed, validate=True)
        # Base64 has spare bits in its last digit, which would give a replay another hash.
        if not sealed.endswith(pybase64.b64encode_as_string(raw[len(raw) // 3 * 3 :])):
            raise ValueError
        if len(sealed) != (len(raw) + 2) // 3 * 4:
            raise ValueError
        return decryptor.update(raw) + decryptor.finalize()
    except (InvalidTag, ValueError):
        raise BrokenSealError("its seal is broken") from None


def read_frame(frame: bytes) -> Json:
    parts = _parts(memoryview(frame))
    message = load_bounded(bytes(next(parts, b"")), MOST_JSON_BYTES, "the message")
    if not isinstance(message, dict):
        raise FedspanError("the message is not a JSON object")
    for piece in _pieces(message):
        piece.append(pybase64.b64encode_as_string(next(parts, b"")))
    return message


def _parts(frame: memoryview) -> Iterator[memoryview]:
    while frame:
        end = 4 + int.from_bytes(frame[:4], "big")
        yield frame[4:end]
        frame = frame[end:]


def _detached(message: Json, attachments: list[bytes]) -> Json:
    """Without the bytes of its chunks, which in base64 twice would pass the service's limit."""
    light = dict(message)
    for name, value in message.items():
        if name in ("request", "inbound", "outbound") and isinstance(value, dict):
            light[name] = _detached(value, attachments)
        elif name == "pieces":
            light[name] = [piece[:-1] for piece in value]
            attachments += [pybase64.b64decode(piece[-1], validate=True) for piece in value]
    return light


def _pieces(message: Json) -> Iterator[list[Any]]:
    for name, value in message.items():
        if name in ("request", "inbound", "outbound") and isinstance(value, dict):
            yield from _pieces(value)
        elif name == "pieces" and isinstance(value, list):
            yield from (piece for piece in value if isinstance(piece, list))
