"""Training on a GPU, beside pfl and a plain loop."""
