"""Samples that have no labels, for a trained model to predict."""
