"""One engine computes a prompt's keys and recurrent state, and another decodes from them.

docs/reference/engine-api.md describes its use.
"""
