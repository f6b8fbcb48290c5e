"""Runs cases against a kernel in a process of its own, and turns failures into findings."""
