"""The run folder, and the ways to look at a run."""
