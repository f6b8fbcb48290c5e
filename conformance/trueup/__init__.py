"""A conformance harness for LLM inference.

pytest imports this package in every run of whoever installs it, so it imports nothing heavy.
"""
