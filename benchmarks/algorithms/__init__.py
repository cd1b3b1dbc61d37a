"""What the algorithms achieve. Run each as `python -m benchmarks.algorithms.NAME`."""
