"""Wording that findings and reports share."""

import re
from collections.abc import Sequence

from trueup.results import SINGLE_RANK

# Terminal escapes, characters that XML forbids, and those that reorder or break the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
LONGEST_TEXT = 4000


def printable(text: str, longest: int = LONGEST_TEXT) -> str:
    """Control characters are spelled out. A long text keeps both ends, since a traceback's point is its last line."""
    if len(text) > longest:
        text = f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, longest: int = 400) -> str:
    return printable(" ".join(text.split()), longest)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].removesuffix('.')}."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('x') else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def share(used: float) -> str:
    """Of an error budget."""
    if used >= 10:
        return f"{used:,.0f}x" if used < 1e6 else "over 1e6x"
    return "<1%" if 0 < used < 0.005 else f"{used:.0%}"


def cell_name(cell: tuple[str, str, str, str]) -> str:
    hardware, target, dtype, layout = cell
    return "-".join(filter(None, (hardware, target, dtype, "" if layout == SINGLE_RANK else layout)))
