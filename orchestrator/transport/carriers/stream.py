"""Blobs as binary frames on a site's SSH connection, beside the calls.

The supervisor puts them straight into the workspace, so to a worker this is the disk carrier. A
transfer that is cut goes on with the pieces that it lacks.
"""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from endpoint_functions.site.workspace import Workspace
from endpoint_functions.transfer.supervisor import Kind
from endpoint_functions.wire.messages import Json
from orchestrator.transport.caller import TransferStats, retried
from orchestrator.transport.event_loop import together
from orchestrator.transport.ssh.channel import SshChannel

PIECE_BYTES = 1 << 20
PIECES_IN_FLIGHT = 8

Piece = tuple[str, int]
"""A blob's name, and where in it the piece starts."""


class StreamCarrier:
    def __init__(self, channel: SshChannel, workspace: str | None, run: str) -> None:
        self._channel, self._workspace = channel, workspace
        self._paths = Workspace(Path(), run)

    async def send(self, files: Mapping[str, Path], stats: TransferStats) -> Json:
        ends = {name: _starts(path.stat().st_size)[-1] for name, path in files.items()}
        token = uuid.uuid4().hex[:8]

        async def write(name: str, offset: int) -> None:
            with files[name].open("rb") as file:
                piece = os.pread(file.fileno(), PIECE_BYTES, offset)
            draft = str(self._paths.incoming / f"{name}.{token}")
            about = {"offset": offset, "draft": draft, "last": offset == ends[name]}
            await self._ask(Kind.WRITE, name, about, piece)

        earlier = ((name, at) for name, end in ends.items() for at in range(0, end, PIECE_BYTES))
        await _move(earlier, write, stats)
        await _move(ends.items(), write, stats)
        return {"carrier": "disk"}

    async def fetch(
        self, outbound: Json, sizes: Mapping[str, int], folder: Path, stats: TransferStats
    ) -> bool:
        gone: set[str] = set()

        async def read(name: str, offset: int) -> None:
            size = min(PIECE_BYTES, sizes[name] - offset)
            piece = await self._ask(Kind.READ, name, {"offset": offset, "size": size})
            if len(piece) != size:
                gone.add(name)
                return
            with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(piece)

        await _move(((name, at) for name in sizes for at in _starts(sizes[name])), read, stats)
        return not gone

    async def _ask(self, kind: Kind, name: str, about: Json, content: bytes = b"") -> bytes:
        where = {"workspace": self._workspace, "path": str(self._paths.blob(name))}
        return await asyncio.wrap_future(self._channel.ask(kind, where | about, content))

    async def close(self) -> None:
        pass

    def release(self, stats: TransferStats) -> None:
        pass


def _starts(size: int) -> range:
    return range(0, max(size, 1), PIECE_BYTES)


async def _move(
    pieces: Iterable[Piece], move: Callable[[str, int], Awaitable[None]], stats: TransferStats
) -> None:
    lacking = dict.fromkeys(pieces)

    async def attempt() -> None:
        turns = iter(list(lacking))

        async def in_turn() -> None:
            for piece in turns:
                await move(*piece)
                del lacking[piece]

        await together([in_turn() for _ in range(min(len(lacking), PIECES_IN_FLIGHT))])

    await retried(attempt, stats)
