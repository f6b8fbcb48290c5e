"""Importing this package repairs Triton's interpreter. It relies on private names of Triton 3.6 to 3.9."""

from trueup_engine.kernels.repairs import floats, language, libdevice, speed

speed.install()
floats.install()
language.install()
libdevice.install()
