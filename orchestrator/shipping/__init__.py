"""How code reaches a site: fedspan's own, and the user's."""

from orchestrator.shipping.fingerprints import fingerprint
from orchestrator.shipping.own_source import package_source, portable_run
from orchestrator.shipping.packing import Package, pack
from orchestrator.shipping.references import is_reference, resolve, resolved

__all__ = [
    "Package",
    "fingerprint",
    "is_reference",
    "pack",
    "package_source",
    "portable_run",
    "resolve",
    "resolved",
]
