"""The two ways to have all ranks do something: as this process's children, or as its peers under torchrun."""

import os
import pickle
import tempfile
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

from torch import distributed

from trueup_engine.errors import BadOption, EngineError, RankFailed
from trueup_engine.parallel.journal import END, Collective, disagreement, read_journal
from trueup_engine.parallel.member import Member, placed
from trueup_engine.parallel.pool import RankPool
from trueup_engine.parallel.stage import Reply, Stage, Task
from trueup_engine.parallel.wire import packed
from trueup_engine.rank import Setup

_LOOK = 0.2  # seconds between looks at the journals
_START = 120.0  # the least time for the processes to start and meet
_LOAD = 86_400.0  # loading takes as long as the model is large


class Crew(ABC):
    """Tasks are answered in the order of their launch. After a `RankFailed`, every call raises it again."""

    failure: RankFailed | None = None
    transport: str | None
    timeout: float  # for an answer; under torchrun only the first one counts

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's result for a method of `Stage`. No task may be under way."""

    @abstractmethod
    def launch(self, task: Task) -> None: ...

    @abstractmethod
    def collect(self) -> list[Reply]: ...

    @abstractmethod
    def close(self) -> None: ...

    def require_alive(self) -> None:
        if self.failure:
            raise self.failure

    def fail(self, message: str, detail: str = "") -> NoReturn:
        self.failure = RankFailed(message, detail)
        self.close()
        raise self.failure

    def checked(self, answers: Sequence[Any]) -> list[Any]:
        for rank, answer in enumerate(answers):
            if isinstance(answer, RankFailed):
                self.fail(f"rank {rank} {answer}", answer.detail)
            if isinstance(answer, EngineError):
                raise answer
        if isinstance(answers[0], Reply) and (
            problem := disagreement({n: [*each.calls, END] for n, each in enumerate(answers)})
        ):
            self.fail(problem)
        return list(answers)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class Children(Crew):
    def __init__(self, setup: Setup, pool: RankPool | None, timeout: float, kind: type[Stage]) -> None:
        count = setup.layout.ranks
        try:
            packed(setup.backend)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise BadOption(
                f"with several ranks, the backend must be a name or be importable by each: {error}"
            ) from None
        if pool and (pool.in_use or not pool.alive or pool.size < count):
            raise BadOption(f"layout {setup.layout} needs a live pool of {count} ranks that no other engine is using")
        self._pool, self._own_pool, self.timeout = pool or RankPool(count), pool is None, timeout
        self._pool.in_use = True
        self._folder = tempfile.TemporaryDirectory(prefix="trueup-ranks-")
        self._answers: list[deque[Any]] = [deque() for _ in range(count)]
        self._asked: deque[int | None] = deque()  # the index of each task that is under way
        self._open = True
        setups = [placed(setup, rank, count) for rank in range(count)]
        self.transport = setups[0].transport
        try:
            # The transport's own timeout is later than ours, which can tell who is to blame.
            shared = Path(self._folder.name), 2 * max(timeout, _START), kind
            self._ask([packed(("join", (each, rank, *shared), {})) for rank, each in enumerate(setups)])
            self._await(max(timeout, _START))
            self.call("load")
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, **named: Any) -> list[Any]:
        self._ask([packed((method, arguments, named))] * len(self._answers))
        return self._await(_LOAD if method == "load" else self.timeout)

    def launch(self, task: Task) -> None:
        self._ask([packed(("run", (task,), {}))] * len(self._answers), task.index)

    def collect(self) -> list[Reply]:
        return self._await(self.timeout)

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        try:
            if not (self._own_pool or self.failure or None in self._asked):
                while self._asked:
                    self.collect()
                self.call("leave", everything=True)
                self._pool.in_use = False
        finally:
            if self._pool.in_use:
                self._pool.close()
            self._folder.cleanup()

    def _ask(self, messages: Sequence[bytes], task: int | None = None) -> None:
        self.require_alive()
        self._asked.append(task)
        for rank, message in enumerate(messages):
            self._pool.send(rank, message)

    def _await(self, timeout: float) -> list[Any]:
        self.require_alive()
        deadline = time.monotonic() + timeout
        while late := {self._pool.connections[rank]: rank for rank, box in enumerate(self._answers) if not box}:
            ready = wait(list(late), _LOOK)
            for connection, rank in late.items():
                if connection in ready:
                    try:
                        self._answers[rank].append(answer := pickle.loads(connection.recv_bytes()))
                    except (EOFError, OSError):
                        self._blame(self._pool.post_mortem())
                    if self._asked[0] is not None and isinstance(answer, EngineError):  # the others may wait for it
                        self._blame_error(rank, answer)
            if not ready and (problem := disagreement(self._journals())):
                self.fail(problem)
            if not ready and time.monotonic() > deadline:
                self.fail(f"{self._laggard(list(late.values()))} within {timeout:g} s (rank_timeout)")
        self._asked.popleft()
        return self.checked([box.popleft() for box in self._answers])

    def _blame_error(self, rank: int, error: EngineError) -> NoReturn:
        """A rank's error may be only that another has died under its collective."""
        time.sleep(_LOOK)
        if not self._pool.alive:
            self._blame(self._pool.post_mortem())
        self._blame(f"rank {rank} {error}", getattr(error, "detail", ""))

    def _blame(self, message: str, detail: str = "") -> NoReturn:
        self.fail(disagreement(self._journals()) or message, detail)

    def _journals(self) -> Mapping[int, Sequence[Collective]]:
        if (task := self._asked[0]) is None:
            return {}
        folder, done = Path(self._folder.name), [box[0] if box else None for box in self._answers]
        return {
            rank: [*reply.calls, END] if isinstance(reply, Reply) else read_journal(folder / f"journal{rank}", task)
            for rank, reply in enumerate(done)
        }

    def _laggard(self, late: Sequence[int]) -> str:
        journals = self._journals()
        for rank in late:
            for call in journals.get(rank, [])[-1:]:
                for other in call.ranks:
                    if not any(each[:3] == call[:3] for each in journals[other]):
                        return f"rank {other} has stalled: it did not reach the {call}, where rank {rank} waits for it,"
        return f"rank {' and rank '.join(map(str, late))} did not answer"


class Peers(Crew):
    """Every process runs the same script, so each schedules the same steps. They share only the answers."""

    def __init__(self, setup: Setup, timeout: float, kind: type[Stage]) -> None:
        rank, count, local_rank, local_count = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        setup.layout.require(
            count == setup.layout.ranks, f"tp x pp must be the {count} processes that torchrun started"
        )
        setup = placed(setup, local_rank, local_count)
        self.transport, self._member = setup.transport, Member()
        self._member.join(setup, rank, None, timeout, kind)
        self._control = self._member.side_group(timeout)
        self._lead = setup.layout.pp - 1 - rank // setup.layout.tp  # tasks by which it runs ahead of the last stage
        self._waiting: deque[Task] = deque()
        self._done: deque[tuple[Any, Any]] = deque()
        self._open = True
        try:
            self.call("load")
        except EngineError:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self.require_alive()
        return self._shared(method, self._member.answer(method, *arguments))

    def launch(self, task: Task) -> None:
        self.require_alive()
        self._waiting.append(task)

    def collect(self) -> list[Reply]:
        self.require_alive()
        while self._waiting and len(self._done) <= self._lead:
            task = self._waiting.popleft()
            work = hash(tuple((*step.request_ids, *step.token_ids.tolist()) for step in task.steps))
            self._done.append((work, answer := self._member.answer("run", task)))
            if isinstance(answer, RankFailed):  # leaving closes the connections on which the others may wait
                self.fail(f"rank {distributed.get_rank()} {answer}", answer.detail)
        return self._shared(*self._done.popleft())

    def close(self) -> None:
        if self._open:
            while not self.failure and (self._waiting or self._done):
                self.collect()
            self._open = False
            self._member.leave(everything=bool(self.failure))

    def _shared(self, work: Any, answer: Any) -> list[Any]:
        pairs: list[Any] = [None] * distributed.get_world_size()
        try:
            distributed.all_gather_object(pairs, (work, packed(answer)), self._control)
        except RuntimeError as error:
            self.fail(f"another rank has died or stalled: {error}")
        if any(each != work for each, _ in pairs):
            self.fail("the ranks were given different requests: under torchrun, all must make the same calls")
        return self.checked([pickle.loads(answer) for _, answer in pairs])
