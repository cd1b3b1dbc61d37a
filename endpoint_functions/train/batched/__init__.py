"""Many small clients that take their steps as one.

A small dense model spends most of a step in Python, and a group of clients pays for that once:
their batches go through the model as one, and only the linear layers tell the clients apart.

`choice` makes the groups, and `steps` trains one with its clients' `layers`. `trials`
asks the gate whether a model allows this.
"""
