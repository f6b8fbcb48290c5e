"""Every parallel layout against the same reference and budgets as a single rank. Importing this loads no torch."""

SUITE = "layouts"
SEARCH = "search"
MOST_RANKS = 8
