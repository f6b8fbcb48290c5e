"""The kinds of fault that the operations beside attention share."""

from trueup.faults import planted

DROPPED = planted("Option silently dropped")
BOUNDARY = planted("Tile or split boundary")
PRECISION = planted("Precision lost")
STRIDE = planted("Stride assumed")
FORMULA = planted("Wrong formula")
