"""A package, so that it wins over the `tests` that globus-compute-endpoint installs."""
