"""The structure of one attention call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isfinite
from types import MappingProxyType
from typing import Any, ClassVar, Self

from trueup.contract import Case
from trueup.dtypes import ARITHMETIC, FP8
from trueup.words import counted

Request = tuple[int, int]  # new tokens, keys
MAX_ELEMENTS = 1 << 30
MAX_PAIRS = 1 << 32
LARGEST_STAND_IN = 160_000_000  # elements; MLA with 16 heads still gets past 16,384 keys

# The parameter that a kernel must name for a field to be tested.
PARAMETERS = MappingProxyType(
    {"causal": "causal", "window": "window", "chunk": "chunk", "softcap": "softcap", "sinks": "sinks"}
    | {"scales": "k_scale", "tree": "tree_mask", "lse": "return_lse", "cross": "cross"}
)

# Each named choice in plain words. The first is the default.
CHOICES = MappingProxyType(
    {
        "scores": {
            "gaussian": "",
            "equal": "equal scores",
            "mild": "nearly equal scores",
            "peaked": "peaked scores",
            "huge": "scores spread over hundreds",
            "high": "scores near +300",
            "low": "scores near -300",
            "dominant": "one dominant first key",
            "staircase": "weights that halve from key to key",
            "ramp": "scores that rise along the keys",
            "outliers": "outlier channels in q and k",
        },
        "values": {
            "gaussian": "",
            "census": "one marked channel per key",
            "offset": "values of one sign",
            "wide": "values of very different sizes",
        },
        "scales": {
            "none": "",
            "ones": "KV scales of 1",
            "tensor": "KV scales",
            "head": "KV scales that differ by head",
        },
        "pages": {"ordered": "", "shuffled": "shuffled pages", "shared": "pages shared between requests"},
        "pool": {"small": "", "high": "page ids past 2^16", "huge": "cache offsets past 2^31 elements"},
        "q_layout": {
            "contiguous": "",
            "fused": "q sliced from a fused QKV tensor",
            "padded": "q with gaps between heads",
            "transposed": "q stored head first",
            "broadcast": "q with a stride of zero",
        },
        "after": {
            "nothing": "",
            "contents": "an earlier call on the same tensors with other contents",
            "lengths": "an earlier call on the same tensors with other lengths and scale",
            "larger": "an earlier, larger call",
            "queries": "an earlier call with the same kv_lens and other q_lens",
        },
        "junk": {"finite": "", "nan": "NaN in the slots that no query sees"},
    }
)


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    op: ClassVar[str] = "attention"
    kv_dtype: str | None = None  # an fp8 format, or None for `dtype`
    requests: tuple[Request, ...] = ((1, 1),)
    copies: int = 1  # the batch is `requests` this many times, with different contents
    kv_heads: int = 1
    group: int = 1
    dk: int = 64
    dv: int | None = None
    page_size: int = 16
    gain: float = 1.0  # scale * sqrt(dk)
    causal: bool = True
    cross: bool = False
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False
    tree: bool = False
    lse: bool = False
    scales: str = "none"
    scores: str = "gaussian"
    values: str = "gaussian"
    pages: str = "ordered"
    pool: str = "small"
    q_layout: str = "contiguous"
    after: str = "nothing"
    junk: str = "finite"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}")
        if self.dtype not in ARITHMETIC or self.kv_dtype not in (None, *FP8):
            raise ValueError(f"dtype must be one of {', '.join(ARITHMETIC)}, and kv_dtype one of {', '.join(FP8)}")
        sizes = (self.copies, self.kv_heads, self.group, self.dv, self.page_size, self.window, self.chunk)
        if not all(size is None or (isfinite(size) and size > 0) for size in (*sizes, self.gain, self.softcap)):
            raise ValueError("sizes, gain and softcap must be positive")
        if self.dk < 2 or self.seed < 0:
            raise ValueError("dk must be at least 2, and the seed at least 0")
        if self.cross and (self.causal or any(new and not keys for new, keys in self.requests)):
            raise ValueError("cross needs causal=false, and a key for each request that has a query")
        if not self.tokens or not all(
            min(new, keys) >= 0 and (new <= keys or self.cross) for new, keys in self.requests
        ):
            raise ValueError("each request needs 0 <= new tokens <= keys, and one needs a new token")
        if not self.causal and (self.window or self.chunk or self.tree):
            raise ValueError("window, chunk and tree need causal attention")
        if self.kv_dtype and self.scales == "none":
            raise ValueError("an fp8 cache needs scales")
        slots = self.copies * sum(keys + self.page_size for _, keys in self.requests)
        elements = (slots * self.kv_heads + self.tokens * self.q_heads) * (self.dk + self.v_size)
        if elements > MAX_ELEMENTS or self.pairs > MAX_PAIRS:
            raise ValueError("a case may have at most 2^30 elements and 2^32 scores")

    @property
    def batch(self) -> tuple[Request, ...]:
        return self.requests * self.copies

    @property
    def tokens(self) -> int:
        return self.copies * sum(new for new, _ in self.requests)

    @property
    def longest(self) -> int:
        return max(keys for _, keys in self.requests)

    @property
    def q_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def pairs(self) -> int:
        return self.copies * self.q_heads * sum(new * keys for new, keys in self.requests)

    @property
    def v_size(self) -> int:
        return self.dv or self.dk

    @property
    def latent(self) -> bool:
        """MLA, whose values are the leading channels of its keys."""
        return (self.kv_heads, self.dk, self.dv) == (1, 576, 512)

    def work(self) -> tuple[int, ...]:
        streams = self.copies * len(self.requests) * self.q_heads
        keys = self.copies * self.q_heads * sum(keys for _, keys in self.requests)
        pages = -(-keys // self.page_size)
        return self.longest, streams, self.tokens * self.q_heads, pages, keys, keys * self.dk, self.pairs

    def tiles(self) -> int:
        steps = sum(-(-new * self.group // 64) * (2 + keys // 128) for new, keys in self.requests)
        return self.copies * self.kv_heads * steps

    def needs(self) -> list[str]:
        """The options and kinds of input, in plain words."""
        phrases = [
            self.kv_dtype and f"an {self.kv_dtype} cache",
            self.gain != 1 and "a scale other than 1/sqrt(dk)",
            not self.causal and "causal=False",
            self.cross and "keys of another sequence",
            *(getattr(self, name) and f"{name}={getattr(self, name):g}" for name in ("window", "chunk", "softcap")),
            self.sinks and "sinks",
            self.tree and "a tree mask",
            self.lse and "the LSE",
            *(choices[getattr(self, name)] for name, choices in CHOICES.items()),
        ]
        return [phrase for phrase in phrases if phrase]

    def describe(self) -> str:
        if len(self.batch) == 1:
            batch = f"{counted(self.tokens, 'new token')} on {counted(self.longest, 'key')}"
        else:
            batch = f"{len(self.batch):,} requests with {counted(self.tokens, 'new token')} and up to "
            batch += counted(self.longest, "key")
        size = f"{self.dk}/{self.dv}" if self.dv else self.dk
        shape = f"{self.q_heads}:{self.kv_heads} heads of {size}, pages of {self.page_size}"
        return ", ".join([self.dtype, batch, shape, *self.needs()])

    def parameters(self) -> frozenset[str]:
        return frozenset(PARAMETERS[name] for name in super().traits() & PARAMETERS.keys())

    def traits(self) -> frozenset[str]:
        # One fault usually shows under many kinds of input and sizes.
        return super().traits() - {"dtype", "requests", "copies", "scores", "values", "dk", "page_size"}

    def advisory(self) -> str | None:
        return "NaN in unused slots stays out of the result" if self.junk == "nan" else None

    def simpler(self) -> Iterator[Self]:
        if self.dv and (square := self.but(dk=64, dv=None)):
            yield square
        if self.pool == "huge":
            yield replace(self, pool="high", page_size=1)
        yield from super().simpler()

    def smaller(self) -> Iterator[Self]:
        return filter(None, (self.but(**change) for change in self._reductions()))

    def _reductions(self) -> Iterator[dict[str, Any]]:
        requests = self.requests
        if self.copies > 1:
            yield from ({"copies": copies} for copies in _lower(self.copies, 1))
        if len(requests) > 1:
            middle = len(requests) // 2
            yield from ({"requests": part} for part in (requests[:middle], requests[middle:]))
            yield from ({"requests": requests[:i] + requests[i + 1 :]} for i in range(len(requests)))
        if self.longest > 8:
            yield self._half_lengths()
        for name in ("kv_heads", "group", "window", "chunk"):
            # A window of 1 is a special case in many kernels, so stopping at 2 keeps the fault the same.
            least = 2 if name in ("window", "chunk") else 1
            yield from ({name: size} for size in _lower(getattr(self, name) or 0, least))
        for index, (new, keys) in enumerate(requests):
            shorter = [(fewer, keys - new + fewer) for fewer in _lower(new, 1)]
            shorter += [(new, fewer) for fewer in _lower(keys, 1 if self.cross else new)]
            shorter += [(fewer, keys) for fewer in _lower(new, 1)]
            yield from ({"requests": (*requests[:index], request, *requests[index + 1 :])} for request in shorter)

    def _half_lengths(self) -> dict[str, Any]:
        def half(size: int) -> int:
            return size if size <= 4 else size // 2 + 1

        spans = {name: half(size) for name in ("window", "chunk") if (size := getattr(self, name))}
        halves = [(half(new), half(keys)) for new, keys in self.requests]
        return {"requests": tuple((new if self.cross else min(new, keys), keys) for new, keys in halves), **spans}

    def louder(self) -> Iterator[Self]:
        for scores, values in (("equal", "census"), ("mild", "offset"), ("dominant", "offset"), ("low", "gaussian")):
            yield replace(self, scores=scores, values=values)

    def halved(self) -> Self | None:
        # Heads go first, because lengths and batch sizes are what most edge cases are about.
        if self.kv_heads > 2 or (self.kv_heads == 2 and self.longest > 256):
            return replace(self, kv_heads=self.kv_heads // 2)
        if self.group > 2 or (self.group == 2 and self.longest > 256):
            return replace(self, group=self.group // 2)
        if self.copies > 1:
            return replace(self, copies=self.copies // 2)
        if len(self.requests) > 4:
            return self.but(requests=self.requests[::-2][::-1])
        return self.but(**self._half_lengths()) if self.longest > 8 else None

    def like(self, accepted: Self) -> Iterator[Self]:
        def borrowed(*names: str) -> dict[str, Any]:
            return {name: getattr(accepted, name) for name in names}

        plain = {"q_layout": "contiguous", "scales": "tensor" if self.scales == "head" else self.scales}
        if self.scales != "none" and not self.kv_dtype:
            plain["scales"] = "none"
        sizes = plain | borrowed("page_size", "dk", "dv")
        heads = sizes | borrowed("kv_heads", "group")
        decode = {"requests": tuple((1, keys) for _, keys in self.requests if keys)}
        prefill = {"requests": tuple((min(keys, 1025),) * 2 for _, keys in self.requests if keys), "copies": 1}
        filled = {"requests": tuple(request for request in self.requests if request[0])}
        route = decode if all(new == 1 for new, _ in accepted.requests) else filled
        # What a kernel takes may depend on both sizes, so the foothold's are not enough. The commonest take turns.
        usual = [{"page_size": 128}, {"dk": 128} if (self.dk, self.dv) == (64, None) else {}][:: (-1) ** self.seed]
        changes = [plain, borrowed("page_size"), *usual, sizes, heads | filled, sizes | route, heads | route]
        if all(new == keys for new, keys in accepted.requests):
            changes.append(heads | prefill)
        options = sorted(super().traits() & PARAMETERS.keys() - {"scales"})
        if len(options) > 2:  # the kernel may decline only their combination
            fewer = [{name: getattr(AttentionCase, name)} for name in options]
            changes += [base | without for base in (plain, heads | route) for without in fewer]
        cases = dict.fromkeys(self.but(**change) for change in changes)
        return (case._affordable() for case in cases if case and case != self)

    def _affordable(self) -> Self:
        """Borrowed heads can make a long case many times larger, for a kernel that repeats KV heads most of all."""
        too_large = len(self.batch) * self.longest * self.q_heads * self.dk > LARGEST_STAND_IN
        shorter = too_large and self.longest > 8 and self.but(**self._half_lengths())
        return shorter._affordable() if shorter else self

    def earlier(self) -> Self | None:
        other = replace(self, seed=self.seed + 1, after="nothing")
        if self.after == "lengths":
            # Each request keeps its number of pages, so that every tensor keeps its shape.
            requests = tuple((new, _other_in_page(new, keys, self.page_size)) for new, keys in self.requests[::-1])
            return replace(other, requests=requests, gain=self.gain * 1.5)
        if self.after == "queries":
            turned = zip(self.requests[-1:] + self.requests[:-1], self.requests, strict=True)
            return other.but(requests=tuple((new, keys) for (new, _), (_, keys) in turned)) or other
        if self.after == "larger":
            requests = tuple((new, 2 * keys + 70) for new, keys in self.requests)
            return replace(other, requests=requests, copies=self.copies + 1)
        return other if self.after == "contents" else None


def _lower(size: int, least: int) -> Iterator[int]:
    """Sizes from `least` up to `size - 1`, at gaps that halve, so that repeated steps bisect."""
    gap = size - least
    while gap > 0:
        yield size - gap
        gap //= 2


def _other_in_page(new: int, keys: int, page_size: int) -> int:
    page_end = -(-keys // page_size) * page_size
    return page_end if keys != page_end else max(new, keys - page_size + 1, min(keys, 1))
