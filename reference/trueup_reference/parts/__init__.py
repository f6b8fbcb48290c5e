"""The parts that models are made of. Each knows its tensors' names and shapes, and its mathematics.

Activations are [tokens, width] for one whole sequence, whose positions count from 0. Each step that an engine would
round after is a `Call`. A module's `KINDS` has the function for each kind of call that it adds.
"""
