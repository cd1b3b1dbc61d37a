"""A site that the system's `ssh` reaches. The far end is `transfer/supervisor.py`."""
