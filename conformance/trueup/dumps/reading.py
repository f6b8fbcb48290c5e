"""Dumps on disk. Nothing in them is run: safetensors holds no code, and torch reads only tensors and containers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trueup.dumps.passes import (
    CHOICE,
    INPUT,
    LAYER,
    LOGITS,
    TOKENS,
    Dump,
    Pass,
    by_token,
    is_head,
    joined,
    named_outputs,
    one_sequence,
)
from trueup.errors import CannotRun
from trueup.words import counted, one_line
from trueup_reference.config import require_fetched

_RANK = re.compile(r"TP(\d+)_PP(\d+)_Rank\d+_pid\d+")
_BATCH = "model.forward_batch_info."
_SGLANG_LOGITS = "logits_processor"
# Under tensor parallelism the other tensors are shards or partial sums.
_WHOLE_ON_EACH_RANK = re.compile(rf"((input|post_attention)_layernorm|model\.norm)({INPUT})?$|{CHOICE}$|^{LOGITS}$")


def read_dump(path: Path) -> Dump:
    if not path.exists():
        raise CannotRun(f"there is no file or folder {path}")
    if path.is_dir():
        return _read_sglang(path)
    if path.suffix.lower() in (".pt", ".pth"):
        stored = _load(path)
        tensors = {name: each for name, each in stored.items() if isinstance(each, Tensor)}
        return _own(tensors, path) if TOKENS in stored else _read_sglang(path)
    try:
        return _own(load_file(path), path)
    except SafetensorError as error:
        require_fetched(path)
        advice = ". NumPy arrays can be saved with safetensors.numpy.save_file" * (path.suffix.lower() == ".npz")
        raise CannotRun(f"{path} is truncated or not a safetensors file: {error}{advice}") from None


def _own(tensors: dict[str, Tensor], path: Path) -> Dump:
    if not (tokens := one_sequence(tensors.pop(TOKENS, None))):
        raise CannotRun(f"{path} needs {TOKENS}: the integer token ids of one sequence")
    rows = {name: by_token(name, each, len(tokens)) for name, each in tensors.items()}
    if misshapen := [name for name, each in rows.items() if each is None]:
        shape = list(tensors[misshapen[0]].shape)
        raise CannotRun(f"{one_line(misshapen[0])} in {path} has the shape {shape}, not [{len(tokens)} tokens, ...]")
    return Dump(tokens, {name: each for name, each in rows.items() if each is not None})


def _read_sglang(path: Path) -> Dump:
    stages, split = _stages(path)
    by_stage = [_longest_request(files) for files in stages]
    dump, passes = joined(by_stage[0]), len(stages[0])
    tensors = dict(dump.tensors)
    for later in map(joined, by_stage[1:]):
        if later.tokens != dump.tokens:
            raise CannotRun(f"the pipeline stages in {path} hold different requests")
        tensors |= later.tensors
    notes = [f"SGLang's format: the longest request that ran alone, in {len(by_stage[0])} of {counted(passes, 'file')}"]
    if split:
        tensors = {name: each for name, each in tensors.items() if _WHOLE_ON_EACH_RANK.search(name)}
        notes.append("under tensor parallelism only the first rank's norms, choices of experts and logits are read")
    return Dump(dump.tokens, tensors, notes)


def _stages(path: Path) -> tuple[list[list[Path]], bool]:
    """The first rank's files for each pipeline stage, and whether there are other tensor-parallel ranks."""
    folder = path if path.is_dir() else path.parent
    own = _RANK.fullmatch(folder.resolve().name)
    ranks: dict[tuple[int, int], list[Path]] = defaultdict(list)
    for each in (folder.resolve().parent if own else folder).iterdir():
        if found := _RANK.fullmatch(each.name):
            ranks[int(found[2]), int(found[1])].append(each)
    folders = (
        [folder]
        if own or not ranks
        else [each for (_, rank), same in sorted(ranks.items()) if not rank for each in same]
    )
    if not own and any(len(same) > 1 for same in ranks.values()):
        raise CannotRun(f"{path} holds the dumps of several runs or replicas; give the folder of one process")
    stages = [sorted(each.glob("Pass*.pt")) for each in folders] if path.is_dir() else [[path]]
    if not stages or not all(stages):
        raise CannotRun(f"{path} has no Pass*.pt files of SGLang's; a dump in trueup's format is one .safetensors file")
    return stages, any(rank for _, rank in ranks)


def _longest_request(files: list[Path]) -> list[Pass]:
    """Passes that each hold one request, and go on from one another. A server also dumps its own warm-up."""
    best, chain = list[Pass](), list[Pass]()
    for start, current in _passes(files):
        if start == 0:
            chain = []
        if current is None or start != sum(len(each.tokens) for each in chain):
            chain = []
            continue
        chain = [*chain, current]
        best = max(chain, best, key=lambda passes: sum(len(each.tokens) for each in passes))
    if not best:
        raise CannotRun(
            f"no pass in {files[0].parent} holds one request from its first token; send one at a time, with"
            " --disable-radix-cache and --disable-cuda-graph"
        )
    if not any(map(is_head, best[-1].tensors)) and len(best) > 1 and LOGITS in best[-2].tensors:
        best.pop()  # its logits were never written, and would void those before
    return best


def _passes(files: list[Path]) -> Iterator[tuple[int, Pass | None]]:
    """Each with its first position; None for a batch. Some releases write a pass's logits into the next file."""
    earlier: Pass | None = None
    for file in files:
        stored = _load(file)
        ids, positions, lengths = (stored.get(_BATCH + name) for name in (TOKENS, "positions", "seq_lens"))
        if not (isinstance(ids, Tensor) and isinstance(positions, Tensor) and isinstance(lengths, Tensor)):
            raise CannotRun(f"{file} lacks {_BATCH}{TOKENS}, positions or seq_lens, so it is no dump of SGLang's")
        current, start = None, int(lengths.sum()) - ids.numel()
        if lengths.numel() == 1 and ids.numel() and positions.tolist() == list(range(start, start + ids.numel())):
            current = Pass(ids.flatten().tolist(), {})
            named = {key: each for name, output in stored.items() for key, each in _meanings(name, output).items()}
            rows = {name: by_token(name, each, ids.numel()) for name, each in named.items()}
            current.tensors.update({name: each for name, each in rows.items() if each is not None})
        order, logits = list(stored), stored.get(_SGLANG_LOGITS)
        if isinstance(logits, Tensor) and logits.shape[:-1] == (1,):
            owner = earlier if order.index(_SGLANG_LOGITS) < order.index(_BATCH + TOKENS) else current
            if owner:
                owner.tensors[LOGITS] = logits
        earlier = current
        yield start, current


def _meanings(name: str, output: Any) -> dict[str, Tensor]:
    owner, _, leaf = name.rpartition(".")
    # One rotary module serves every layer, so each layer's entry holds the last one's result.
    if leaf == "rotary_emb" or not (LAYER.search(name) or name in ("model.embed_tokens", "model.norm")):
        return {}
    return named_outputs(f"{owner}.down_proj{INPUT}" if leaf == "act_fn" else name, output)


def _load(file: Path) -> dict[str, Any]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch's errors for a bad file share no base
        raise CannotRun(
            f"{file} is damaged, or holds more than tensors and is not read ({type(error).__name__})"
        ) from None
    if not isinstance(stored, dict) or not all(isinstance(name, str) for name in stored):
        raise CannotRun(f"{file} does not hold tensors by name")
    return stored
