"""Runs the suites over the hardware matrix, under pytest."""
