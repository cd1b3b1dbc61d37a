"""How code reaches a site: fedspan's own, and the user's."""

from orchestrator.shipping.fingerprints import fingerprint
from orchestrator.shipping.own_source import package_source, portable_run
from orchestrator.shipping.packing import Package, pack
from orchestrator.shipping.references import resolve

__all__ = ["Package", "fingerprint", "pack", "package_source", "portable_run", "resolve"]
