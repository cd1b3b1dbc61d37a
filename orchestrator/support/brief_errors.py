"""How an error that leaves a public method is shown: the user's own lines, then the message.

The exception itself keeps its type, message, cause and traceback. It only gets the method by
which IPython lets an exception draw itself, and a script's hook looks for the same mark.
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from endpoint_functions.common.errors import FedspanError
from orchestrator.support.tracebacks import is_ours, is_users, users_frames, where_it_failed

FULL_TRACEBACK = "FEDSPAN_FULL_TRACEBACK"
_MARK = "_render_traceback_"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def brief_errors(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For each public method that does work."""

    @functools.wraps(method)
    def marking(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            if not is_our_fault(error):
                show_briefly(error)
            raise

    return marking


def show_briefly(error: BaseException) -> None:
    vars(error)[_MARK] = _in_ipython
    if sys.excepthook is sys.__excepthook__:  # a hook of the user's own stays
        sys.excepthook = _in_a_script


def wants_every_frame() -> bool:
    return os.environ.get(FULL_TRACEBACK, "") not in ("", "0")


def is_our_fault(error: BaseException) -> bool:
    """Whether fedspan's own code broke, so that its frames belong in a report."""
    if isinstance(error, FedspanError | KeyboardInterrupt | OSError):
        return False
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    # With one frame the call itself was wrong, as with an unknown keyword.
    return len(files) > 1 and is_ours(files[-1]) and not any(map(is_users, files))


def sentence_of(error: BaseException) -> str:
    """The message, with the error's type unless fedspan wrote it."""
    if isinstance(error, FedspanError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def frames_here(error: BaseException) -> str:
    """The traceback in this process, continued into whatever fedspan has put in its own words."""
    text = "".join(traceback.format_tb(error.__traceback__))
    if isinstance(error, FedspanError) and error.__cause__ is not None:
        text += frames_here(error.__cause__)
    return text


def frames_at_the_site(error: BaseException) -> str:
    frames = users_frames(getattr(error, "remote_traceback", ""), besides=str(error))
    return f"At the site:\n{frames}" if frames else ""


def _brief(error: BaseException) -> str:
    frames = [
        f"Traceback of your own code ({FULL_TRACEBACK}=1 shows every frame):",
        users_frames(frames_here(error)),
        frames_at_the_site(error),
    ]
    if isinstance(error, FedspanError):  # by the name that catches it
        told = [f"FedspanError: {error}", *getattr(error, "__notes__", ())]
    else:
        frames.append(_library_frame(error))
        told = ["".join(traceback.format_exception_only(error)).rstrip()]
        if error.__cause__ is not None:
            told.append(f"Its cause was {sentence_of(error.__cause__)}")
    return "\n\n".join(["\n".join(filter(None, frames)), *told])


def _library_frame(error: BaseException) -> str:
    """The line that failed, where that is a library's, as for inputs that do not fit a layer."""
    last = "".join(traceback.format_tb(error.__traceback__, limit=-1))
    if isinstance(error, KeyboardInterrupt) or users_frames(last):
        return ""
    return where_it_failed(last).partition("\n")[2]


def _in_ipython() -> list[str]:
    """IPython sets `sys.last_value` first. A closure would keep the run's frames in a cycle."""
    error = sys.last_value
    assert error is not None
    if wants_every_frame():
        return "".join(traceback.format_exception(error)).splitlines()
    return _brief(error).splitlines()


def _in_a_script(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if _MARK in vars(error) and not wants_every_frame():
        print(_brief(error), file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, frames)
