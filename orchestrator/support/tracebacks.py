"""Tracebacks as the user reads them: their own frames and source lines, and what they printed."""

import linecache
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports pydantic, which the command's help does without
    from endpoint_functions.wire.replies import RemoteError

MOST_LINES_SHOWN = 10

_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.*)", line (\d{1,9}), .*\n(?!    )', re.MULTILINE)
_CARETS = re.compile(r"^ +[~^]+\n", re.MULTILINE)
_ORCHESTRATOR = re.escape(str(Path(__file__).parents[1]))
_OURS = re.compile(rf"^{_ORCHESTRATOR}/|-packages/orchestrator/|/endpoint_functions/|^fedspan-\w+$")
_LIBRARY_FOLDER = re.compile(r".*/((site|dist)-packages|lib(64)?/python[\d.]+)/")
_GENERATED = re.compile(r"^<(?!i?python-input|stdin)|\.(pyx|pxi|pxd)$")
_COPY_AT_A_SITE = re.compile(r"/[\w.]+-[0-9a-f]{12}/([^/]+)$")
_PRINTED, _MARGIN = "Output before the error:\n", "  > "


def readable(error: "RemoteError") -> "RemoteError":
    """The error with all that is shown beside it in its `traceback`."""
    traceback = _FRAME_WITHOUT_SOURCE.sub(_with_source, error.traceback)
    if error.output:
        output = textwrap.indent(error.output.rstrip("\n"), _MARGIN, lambda line: True)
        traceback = f"{_PRINTED}{output}\n{traceback}"
    return replace(error, traceback=traceback, output="")


def _with_source(frame: re.Match[str]) -> str:
    """Code from a cell or script travels as bytecode, so only this side has its lines.

    The site names the file, so none is read but a cell or a module that this process has run.
    """
    file, number = frame[1], int(frame[2])
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    is_known = file in linecache.cache or any(names.get("__file__") == file for names in modules)
    line = linecache.getline(file, number).strip() if is_known else ""
    return f"{frame[0]}    {line}\n" if line else frame[0]


def is_ours(file: str) -> bool:
    return bool(_OURS.search(file))


def is_users(file: str) -> bool:
    return not (is_ours(file) or _LIBRARY_FOLDER.match(file) or _GENERATED.search(file))


def users_frames(traceback: str, besides: str = "") -> str:
    """The frames outside fedspan and installed libraries, then the last lines that were printed.

    Often there are none. A frame that the message `besides` quotes is left out.
    """
    frames = [_shown(frame) for frame in _FRAME.finditer(traceback) if is_users(frame[1])]
    text = "".join(f"{frame}\n" for frame in dict.fromkeys(frames) if frame not in besides)
    if traceback.startswith(_PRINTED):
        printed = [line for line in traceback.splitlines(True) if line.startswith(_MARGIN)]
        text += f"  {_PRINTED}{''.join(printed[-MOST_LINES_SHOWN:])}"
    return text.rstrip()


def where_it_failed(traceback: str) -> str:
    """A sentence with the line that failed, to end a message. Empty if that line is fedspan's."""
    frames = list(_FRAME.finditer(traceback))
    if users := [frame for frame in frames if is_users(frame[1])]:
        return f"Mend your code or its data:\n{_shown(users[-1])}"
    if not frames or not _LIBRARY_FOLDER.match(frames[-1][1]) or is_ours(frames[-1][1]):
        return ""
    if "-packages/torch/nn/" in frames[-1][1]:
        return f"Check that the model suits the data. It failed in torch:\n{_shown(frames[-1])}"
    return f"It failed in a library, not in your code:\n{_shown(frames[-1])}"


def _shown(frame: re.Match[str]) -> str:
    """With its file as the user knows it, which is also the same for every site."""
    file = frame[1]
    if cell := _cell_of(file):
        place = cell
    elif copy := _COPY_AT_A_SITE.search(file):
        place = f'File "{copy[1]}"'
    else:
        place = f'File "{_LIBRARY_FOLDER.sub("", file)}"'
    text = frame[0].replace(f'File "{file}"', place, 1).replace(", in <module>\n", "\n", 1)
    return _CARETS.sub("", text).rstrip()


def _cell_of(file: str) -> str:
    """ "Cell In[3]", if IPython compiled a cell under this name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return " ".join(label or ())
