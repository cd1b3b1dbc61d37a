"""fedspan's own site half, in forms that a worker without fedspan can run."""

import functools
import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import endpoint_functions
from endpoint_functions import bootstrap

# Evaluated by the worker's unpickler. The text is compiled once a worker, and kept under `key`.
_REBUILD = (
    "(lambda names: names.get('run') or exec(compile(text, 'fedspan-bootstrap', 'exec'), names)"
    " or names['run'])(vars(__import__('sys')).setdefault(key, {'__name__': key}))"
)


@functools.cache
def package_source() -> tuple[str, bytes]:
    """The hash and the zip of `endpoint_functions`."""
    files = bootstrap.package_files(Path(endpoint_functions.__file__).parent)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    digest = bootstrap.digest(files)
    # A site in this very process must keep its modules, even if the files change on disk.
    vars(endpoint_functions)["_digest"] = digest
    return digest, buffer.getvalue()


class _PortableRun:
    def __init__(self) -> None:
        self.__name__ = "fedspan"  # executors name their tasks after it
        text = Path(bootstrap.__file__).read_bytes()
        self._scope = {"text": text, "key": f"_fedspan_{bootstrap.digest({'': text})}"}

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        return bootstrap.run(request)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_REBUILD, dict(self._scope))


@functools.cache
def portable_run() -> Callable[[dict[str, Any]], dict[str, Any]]:
    """`bootstrap.run`, pickled as its source, so that any Python can load it."""
    return _PortableRun()
