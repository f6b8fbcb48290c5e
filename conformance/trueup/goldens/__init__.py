"""Stored inputs, answers and budgets. docs/reference/goldens.md describes the files."""

SUITE = "goldens"
REFERENCE = "reference"  # stands for the float64 reference among the targets
