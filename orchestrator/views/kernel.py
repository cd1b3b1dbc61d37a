"""The notebook that this process may be running in."""

import sys
import weakref
from pathlib import Path
from typing import Any

_views: weakref.WeakKeyDictionary[Any, dict[Path | None, Any]] = weakref.WeakKeyDictionary()


def kernel_shell() -> Any:
    """IPython's shell if this is a Jupyter kernel, else None. It never imports IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def viewed_in_this_cell() -> dict[Path | None, Any]:
    """The live views that the running cell has shown, by folder. They add themselves."""
    shell = kernel_shell()
    execution = shell and shell.displayhook.exec_result
    return _views.setdefault(execution, {}) if execution else {}


def publish(bundle: dict[str, Any], **options: Any) -> None:
    """Show a mapping from media types to content, with the options of IPython's `display`."""
    sys.modules["IPython.display"].display(bundle, raw=True, **options)
