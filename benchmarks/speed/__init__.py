"""Seconds a round: fedspan, a plain PyTorch loop, Flower and pfl, back to back on the same work."""
