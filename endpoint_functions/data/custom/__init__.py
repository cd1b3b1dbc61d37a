"""Data that a user's own code gives: a `Dataset`, a `DataLoader` or an environment."""
