"""The kinds of fault that inference engines' public bug reports show. trueup means to have a planted fault of each."""

from types import MappingProxyType

KINDS = (
    "Window off by one",
    "Option silently dropped",
    "Wrong position origin, lost prefix",
    "Tile or split boundary",
    "32-bit offsets",
    "Unused memory read",
    "Stride assumed",
    "Merge of empty states",
    "LSE in base 2",
    "KV scale misused",
    "Precision lost",
    "MLA or RoPE constant",
    "Expert choice or map",
    "Replicated tensor summed as partial",
    "Uneven sharding",
    "Padding or idle rows leak",
    "Stale graph buffers",
    "Ranks disagree",
    "Prefix ownership or key",
    "Tree mask or draft position",
    "Biased speculative sampling",
    "Recurrent snapshot",
    "Phase guessed from shape",
    "Overlap split",
    "Batch dependence",
)
_SPELLINGS = MappingProxyType(
    {kind.lower(): kind for kind in KINDS}
    | {
        "lost prefix or position origin": "Wrong position origin, lost prefix",
        "padding leaks": "Padding or idle rows leak",
    }
)


def canonical_kind(kind: str) -> str:
    """A fault may also have a kind of its own."""
    return _SPELLINGS.get(kind.lower(), kind[:1].upper() + kind[1:])
