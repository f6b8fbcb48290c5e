"""`trueup golden update`: makes every golden afresh, and says how each differs from the stored one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trueup.budgets.golden import REFERENCE_SHARE, SAME_BUDGET
from trueup.errors import CannotRun
from trueup.goldens import models, operations
from trueup.goldens.manifest import (
    LOGITS,
    MANIFEST,
    MODEL,
    MOST_BYTES,
    OPERATION,
    Goldens,
    StoredSet,
    digest,
    read_goldens,
    spelled,
    write_goldens,
)
from trueup.goldens.tensors import Golden, load, pack
from trueup.leftovers import scratch_folder
from trueup.ops import operation_names
from trueup.tiny import FAMILIES


class Change(NamedTuple):
    what: str  # new, removed, inputs, answer, budget or description
    case: str
    why: str


@dataclass
class Update:
    """Nothing is written before `write`. A set without changes keeps its files as they are."""

    old: Goldens
    sets: dict[str, StoredSet]
    changes: list[Change] = field(default_factory=list)
    contents: dict[str, bytes] = field(default_factory=dict)

    def write(self) -> None:
        write_goldens(self.old, self.sets, self.contents)


def plan_update(folder: Path, only: Sequence[str] = ()) -> Update:
    old = read_goldens(folder) if (folder / MANIFEST).exists() else Goldens(folder, {})
    known, update = [*operation_names(), *FAMILIES], Update(old, dict(old.sets))
    every = dict.fromkeys([*known, *old.sets])
    for name in dict.fromkeys(spelled(name, every) for name in only) or every:
        if name not in every:
            raise CannotRun(f"{name!r} is neither an operation nor a model; choose from {', '.join(every)}")
        if name in known:
            _update_set(update, name)
        else:
            reason = "no such operation or model exists any more"
            update.changes += [Change("removed", case.id, reason) for case in update.sets.pop(name).cases]
    paths = [path for each in update.sets.values() for path in each.files]
    size = sum(len(update.contents.get(path, b"")) or (folder / path).stat().st_size for path in paths)
    if size > MOST_BYTES:
        raise CannotRun(f"the goldens would take {size:,} bytes, and may take {MOST_BYTES:,}")
    return update


def _update_set(update: Update, name: str) -> None:
    checkpoint: dict[str, bytes] = {}
    if name in FAMILIES:
        with scratch_folder() as scratch:
            golden, checkpoint = models.make_golden(name, scratch)
        goldens = [golden]
    else:
        goldens = list(operations.make_goldens(name))
    before, files = [], []
    if entry := update.old.sets.get(name):
        before = load(update.old, name)
        files = [
            file for file in checkpoint if entry.files.get(f"{entry.checkpoint}/{file}") != digest(checkpoint[file])
        ]
    if not (changes := list(_changes(before, goldens, files))):
        return
    tensors = pack(goldens)
    stem = f"{name}-{digest(b''.join([tensors, *checkpoint.values()]))[:8]}"
    contents = {f"{stem}.safetensors": tensors} | {f"{stem}/{file}": content for file, content in checkpoint.items()}
    kind, made, folder = (MODEL, models.MADE, stem) if checkpoint else (OPERATION, operations.MADE, "")
    hashes = {path: digest(content) for path, content in contents.items()}
    update.sets[name] = StoredSet(kind, made, f"{stem}.safetensors", folder, hashes, [each.case for each in goldens])
    update.contents |= contents
    update.changes += changes


def _changes(before: Sequence[Golden], after: Sequence[Golden], changed_files: list[str]) -> Iterator[Change]:
    old = {golden.case.id: golden for golden in before}
    for new in after:
        if new.case.id not in old:
            yield Change("new", new.case.id, new.case.about)
        else:
            yield from _differences(old.pop(new.case.id), new, changed_files)
    yield from (Change("removed", case, "it is no longer among the chosen cases") for case in old)


def _differences(old: Golden, new: Golden, changed_files: list[str]) -> Iterator[Change]:
    case = new.case.id
    if inputs := [*changed_files, *_unequal(old.inputs | old.case.scalars, new.inputs | new.case.scalars)]:
        yield Change("inputs", case, f"the same id now gives another {', '.join(inputs)}")
        return
    if _shapes(old) != _shapes(new):
        yield Change("answer", case, "it has other outputs, or other shapes")
        return
    for name, answer in old.answers.items():
        if old.case.rule == LOGITS:
            used = models.rms(new.answers[name] - answer) / old.budgets["fp32"]
        else:
            used = operations.shares(new.answers[name], answer, old.budgets[name])
        if (share := used.max(initial=0)) > REFERENCE_SHARE:
            size = f"by up to {share:.2g} times its budget" if answer.dtype.kind == "f" else "to other tokens"
            yield Change("answer", case, f"on the same inputs, the reference moved {name} {size}")
    for name, budget in old.budgets.items():
        if (moved := ~np.isclose(new.budgets[name], budget, rtol=SAME_BUDGET, atol=0, equal_nan=True)).any():
            with np.errstate(all="ignore"):
                ratio = new.budgets[name][moved] / budget[moved]
            word = "wider" if ratio.min() > 1 else "narrower" if ratio.max() < 1 else "different"
            yield Change("budget", case, f"{name} is {word}: {ratio.min():.3g} to {ratio.max():.3g} times the stored")
    if old.case != new.case:
        yield Change("description", case, f"its {', '.join(_unequal(vars(old.case), vars(new.case)))} in the manifest")


def _shapes(golden: Golden) -> list[dict[str, tuple[int, ...]]]:
    return [{name: array.shape for name, array in arrays.items()} for arrays in (golden.answers, golden.budgets)]


def _unequal(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def exact(value: object) -> object:
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value

    return [name for name in {**old, **new} if exact(old.get(name, ...)) != exact(new.get(name, ...))]
