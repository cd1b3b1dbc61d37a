"""X25519 key pairs, and the keys that two of them agree on.

`cryptography` is imported on use, as an open site that trains in the clear does without it.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from endpoint_functions.common.atomic import replacing, sync
from endpoint_functions.common.errors import FedspanError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

KEY_BYTES = 32


@dataclass(frozen=True)
class KeyPair:
    """One party's key. Its public half is shown and stored as 64 hexadecimal digits."""

    secret: bytes = field(repr=False)

    @staticmethod
    def generate() -> "KeyPair":
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

        return KeyPair(X25519PrivateKey.generate().private_bytes_raw())

    @cached_property
    def public(self) -> str:
        return _private(self.secret).public_key().public_bytes_raw().hex()

    def agree(self, peer: str, purpose: bytes) -> bytes:
        """HKDF-SHA256 over X25519. The peer gets the same key for the same purpose."""
        return _agreement(self.secret, self.public, peer)(purpose)


@lru_cache(maxsize=1 << 10)  # making it costs as much as an exchange
def _private(secret: bytes) -> "X25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(secret)


@lru_cache(maxsize=1 << 16)  # it costs more than all else that a pair's masks need
def _agreement(secret: bytes, own: str, peer: str) -> Callable[[bytes], bytes]:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    try:
        shared = _private(secret).exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer)))
    except ValueError:
        raise FedspanError(f"{peer[:80]!r} is not a usable public key") from None
    pair = b"fedspan" + b"".join(sorted(map(bytes.fromhex, [own, peer])))
    sha256 = SHA256()
    return lambda purpose: HKDF(sha256, KEY_BYTES, salt=None, info=pair + purpose).derive(shared)


def read_key(path: Path) -> KeyPair:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except FileNotFoundError:
        raise FedspanError(f"the key {path} is gone. Restore it from a backup") from None
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, X25519PrivateKey):
        raise FedspanError(f"the key {path} is damaged. Restore it from a backup")
    return KeyPair(key.private_bytes_raw())


def read_or_make_key(path: Path) -> KeyPair:
    """The file is PKCS #8, and only its owner can read it. Of two makers at once, one wins."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        text = X25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
        with replacing(draft, 0o600) as file:
            file.write(text)
        try:
            sync([draft])
            os.link(draft, path)
            sync([path])
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    return read_key(path)
