"""Backends on other projects' CUDA kernels. Making one raises `ImportError` if its library is not installed."""
