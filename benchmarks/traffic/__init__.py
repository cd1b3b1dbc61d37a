"""What crosses to and from the sites. Run one as `python -m benchmarks.traffic NAME`."""
