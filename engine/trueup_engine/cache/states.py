"""Recurrent state cannot be cut back, so a prefix can be reused only where a step ended: at a snapshot.

A step reads one slot and writes another. A slot that holds the state at a page's end is offered to the prefix tree as
it is, and a later request starts by reading it, so nothing is ever copied.
"""

from dataclasses import dataclass, field

from trueup_engine.cache.pages import JUNK_PAGE, Pool
from trueup_engine.cache.radix import Node

ZEROS = JUNK_PAGE  # the slot that a new request reads


@dataclass(eq=False, slots=True)
class StateLease:
    slots: list[int]  # the state after the computed tokens, and then one for each step that is reserved
    fork: int  # where its prompt leaves the keys that were cached
    passing: Node | None = field(default=None, repr=False)  # its newest snapshot from decoding


class StatePool(Pool):
    name = "recurrent"

    def admits(self, running: int) -> bool:
        """Whether one more request leaves two slots for each."""
        return 2 * (running + 1) <= self.capacity and self.available >= 2

    def open(self, start: Node, fork: int) -> StateLease:
        slot = start.pages.get(self.index, ZEROS)
        if slot != ZEROS:
            self.hold(slot)
        return StateLease([slot], fork)

    def reserve(self, lease: StateLease, steps: int) -> bool:
        while len(lease.slots) <= steps and self.available:
            lease.slots.append(self.allocate())
        return len(lease.slots) > steps

    def advance(self, lease: StateLease, reached: Node | None, *, decoding: bool) -> None:
        """A step has run. `reached` is the node whose page it ended on, if that may be shared."""
        if (old := lease.slots.pop(0)) != ZEROS:
            self.release(old)
        if reached is None or not self.publish(lease.slots[0], reached):
            return
        if decoding:  # or one long answer would push out the snapshots of all prompts
            if lease.passing and (slot := lease.passing.pages.get(self.index, ZEROS)) in self.idle:
                self.evict(slot)
            lease.passing = reached

    def close(self, lease: StateLease) -> None:
        for slot in lease.slots:
            if slot != ZEROS:
                self.release(slot)


def chunk_end(lease: StateLease, start: int, end: int, known: int, page_size: int) -> int:
    """Where a chunk that could run from `start` to `end` should stop, to leave a snapshot that others can use.

    Those places are the fork, the last page's end before the prompt's last token, and any page's end within a prompt.
    """
    for stop in (lease.fork, (known - 1) // page_size * page_size, end if end == known else end - end % page_size):
        if start < stop < end:
            return stop
    return end
