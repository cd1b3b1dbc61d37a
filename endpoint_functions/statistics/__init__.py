"""Describing a site's data without a sample leaving, by the rules of docs/trust.md.

    sources, measures --> ColumnStore --> a Column's Tally --small_cells--> ColumnFigures

Only `ColumnFigures` leave, or tallies with masks on. The orchestrator computes quantiles and the
pool from those alone, so neither can tell anything that the sites kept back.
"""
