"""Sizes that are rounded up to a power of two. Triton's function for it would import Triton before its interpreter."""


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())
