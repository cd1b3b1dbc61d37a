"""The notebook that this process may be running in."""

import sys
from typing import Any


def kernel_shell() -> Any:
    """IPython's shell if this is a Jupyter kernel, else None. It never imports IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def publish(bundle: dict[str, Any], **options: Any) -> None:
    """Show a mapping from media types to content, with the options of IPython's `display`."""
    sys.modules["IPython.display"].display(bundle, raw=True, **options)
