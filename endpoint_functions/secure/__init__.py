"""The secure sum: pairwise masks that cancel, as in section 4 of Bonawitz et al. (2017).

    updates, and a task's entries --> fixed_point --> masks --> the sum --> and back

What is added up is a set of named tensors of integers. `site/guards/masking.py` is the site's half,
and docs/reference/secure-sum.md states the guarantees.
"""
