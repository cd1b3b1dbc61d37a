"""Carrying tasks to a site and replies back."""
