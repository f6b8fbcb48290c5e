"""The host side of the kernels that only some families need. A module lists its own in `KERNELS`, by field of `Ops`."""
