"""The site's half of each algorithm, in a file named like its other half."""

from endpoint_functions.learners.base import Learner

__all__ = ["Learner"]
