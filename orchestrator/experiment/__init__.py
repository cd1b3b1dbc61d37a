"""Experiments: what the command trains, as plain values.

    file --read--> table --flags.apply--> table --schema.parse--> Experiment --building--> Plan

An experiment runs with its file's folder as the working directory. That gives every relative path
one meaning, also those in a reader's options or in the user's own code.
"""
