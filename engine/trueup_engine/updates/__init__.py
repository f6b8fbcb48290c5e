"""Changing a running engine: its adapters, its weights, and the memory that it holds."""
