"""What is known of one site."""

from dataclasses import dataclass, field


@dataclass
class Row:
    """One site in a check. Its fields are the keys of `Check.rows`, and None until known."""

    site: str
    clients: int
    state: str = "queued"
    """queued until a worker answers, then reachable; or failed."""
    locked: bool = False
    """Whether it runs only a study that it has approved."""
    host: str | None = None
    python: str | None = None
    torch: str | None = None
    device: str | None = None
    device_name: str | None = None
    workspace: str | None = None
    free_bytes: int | None = None
    samples: int | None = None
    test_samples: int | None = None
    shape: list[int] | None = None
    classes: list[str] | None = None
    step_seconds: float | None = None
    peak_bytes: int | None = None
    device_bytes: int | None = None
    """What one process will hold of weights, gradients and optimizer, by arithmetic."""
    disk_bytes: int | None = None
    """What a run may need in its workspace."""
    round_bytes: int | None = None
    """The model down and the site's update up, uncompressed."""
    noise: float | None = None
    """Under privacy, the noise multiplier of its smallest client, which needs the most."""
    epsilon: float | None = None
    """And what that client will have spent when the run ends."""
    leaves: list[str] = field(default_factory=list)
    """The names and statistics that a run takes from its data, in sentences."""
    problems: list[str] = field(default_factory=list)
    """What would stop or spoil a run, each with its next step."""
    warnings: list[str] = field(default_factory=list)
    traceback: str = ""
    output: str = ""
    """What your code printed and logged there."""
