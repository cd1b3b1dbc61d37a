"""The parts of an export's `predict.py`, which runs without fedspan.

`export.script` copies a few functions from here, with whatever they use of the project, into one
file. So they may call only what needs no more than the card's libraries.
`outputs` also serves `Run.predict`.
"""
