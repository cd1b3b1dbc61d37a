"""What `Federation.check` returns."""

from dataclasses import asdict
from typing import Any

from orchestrator.check import table
from orchestrator.check.view import display, running_cell


class Check:
    """`rows` has a plain dict for each site. `problems` and `warnings` name their sites."""

    def __init__(self, findings: table.Findings) -> None:
        self._findings, self._cell = findings, running_cell()
        self.rows: list[dict[str, Any]] = [asdict(row) for row in findings.rows]
        self.problems = findings.all_problems()
        self.warnings = findings.all_warnings()

    @property
    def ok(self) -> bool:
        """Whether every site took a training step and nothing stands in a run's way."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return table.as_text(self._findings)

    def _repr_html_(self) -> str:
        return table.as_html(self._findings)

    def _ipython_display_(self) -> None:
        """The cell that made the check has shown its table already."""
        if self._cell is None or running_cell() != self._cell:
            display(self._findings)
