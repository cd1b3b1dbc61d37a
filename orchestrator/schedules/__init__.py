"""Who trains, and when a round closes."""

from orchestrator.schedules.buffered import Buffered
from orchestrator.schedules.sync import Sync

__all__ = ["Buffered", "Sync"]
