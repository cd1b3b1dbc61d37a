"""Pre-flight: what each site has, and whether a real training step works there."""

from orchestrator.check.probing import check_sites
from orchestrator.check.result import Check

__all__ = ["Check", "check_sites"]
