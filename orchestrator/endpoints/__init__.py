"""Endpoints by name: registering, running and finding them. Imports no heavy library."""

from orchestrator.endpoints.records import endpoint_id

__all__ = ["endpoint_id"]
