"""The two ways to have all ranks do something: as this process's children, or as its peers under torchrun."""

import os
import pickle
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed

from trueup_engine.errors import BadOption, EngineError, RankFailed, RanksDisagree
from trueup_engine.parallel.journal import END, Collective, agree, disagreement, read_journal
from trueup_engine.parallel.member import Member, placed
from trueup_engine.parallel.pool import GONE, RankPool
from trueup_engine.parallel.stage import Reply, Stage, Task
from trueup_engine.parallel.wire import packed
from trueup_engine.rank import Setup

_LOOK = 0.2  # seconds between looks at the journals
_START = 120.0  # the least time for the processes to start and meet
_UNTIMED = 14 * 86_400.0  # longer than any rank_timeout; loading takes as long as the model is large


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

    @property
    def interpreted(self) -> bool:
        """Whether a rank has run a kernel in Triton's interpreter. No task may be under way."""
        return any(self.call("interpreted"))

    def require_alive(self) -> None:
        if self.failure:
            raise self.failure

    def fail(self, message: str, error: EngineError | None = None, kind: type[RankFailed] = RankFailed) -> NoReturn:
        """`error` is what a rank answered."""
        self.failure = kind(message, getattr(error, "detail", ""))
        self.failure.__cause__ = getattr(error, "cause", None)
        self.close()
        raise self.failure

    def checked(self, answers: Sequence[Any]) -> list[Any]:
        for rank, answer in enumerate(answers):
            if isinstance(answer, RankFailed):
                self.fail(f"rank {rank} {answer}", answer)
            if isinstance(answer, EngineError):
                raise answer
        if isinstance(answers[0], Reply) and not agree([each.calls for each in answers]):
            self.require_agreement({rank: [*each.calls, END] for rank, each in enumerate(answers)})
        return list(answers)

    def require_agreement(self, journals: Mapping[int, Sequence[Collective]]) -> None:
        if problem := disagreement(journals):
            self.fail(problem, kind=RanksDisagree)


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
        self._folder = tempfile.TemporaryDirectory(dir=self._pool.folder)
        # Open, they can still be read when the ranks have gone and taken their folder with them.
        self._files = [Path(self._folder.name, f"journal{rank}").open("w+b", 0) for rank in range(count)]  # noqa: SIM115
        self._answers = self._pool.inboxes[:count]
        self._asked: deque[int | None] = deque()  # the index of each task that is under way
        self._open = True
        setups = [placed(setup, (setup.storage.device.index or 0) + rank, count) for rank in range(count)]
        self.transport = setups[0].transport
        try:
            self.call("search", list(map(os.path.abspath, sys.path)))
            # The transport must not time out before we do, who can tell which rank is to blame.
            shared = Path(self._folder.name), _UNTIMED, kind
            self._ask([packed(("join", (each, rank, *shared), {})) for rank, each in enumerate(setups)])
            self._await(max(timeout, _START))
            self.call("load")
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, **named: Any) -> list[Any]:
        self._ask([packed((method, arguments, named))] * len(self._answers))
        return self._await(_UNTIMED if method == "load" else max(self.timeout, _START))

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
            for file in self._files:
                file.close()
            self._folder.cleanup()

    def _ask(self, messages: Sequence[bytes], task: int | None = None) -> None:
        self.require_alive()
        self._asked.append(task)
        for rank, message in enumerate(messages):
            self._pool.send(rank, message)

    def _await(self, timeout: float) -> list[Any]:
        self.require_alive()
        deadline = time.monotonic() + timeout
        while True:
            arrived = {rank: box[0] for rank, box in enumerate(self._answers) if box}
            if any(answer is GONE for answer in arrived.values()):
                self._blame(self._pool.post_mortem())
            for rank, answer in arrived.items():  # the others may be waiting for one that has raised
                if isinstance(answer, RankFailed if self._asked[0] is None else EngineError):
                    self._blame_error(rank, answer)
            if not (late := [rank for rank in range(len(self._answers)) if rank not in arrived]):
                break
            if self._pool.wait(_LOOK):
                continue
            self.require_agreement(self._journals())
            if time.monotonic() > deadline:
                self.fail(f"{self._laggard(late)} within {timeout:g} s (rank_timeout)")
        self._asked.popleft()
        return self.checked([box.popleft() for box in self._answers])

    def _blame_error(self, rank: int, error: EngineError) -> NoReturn:
        """A rank's error may be only that another has died under its collective."""
        time.sleep(_LOOK)
        if not self._pool.alive:
            self._blame(self._pool.post_mortem())
        self._blame(f"rank {rank} {error}", error)

    def _blame(self, message: str, error: EngineError | None = None) -> NoReturn:
        self.require_agreement(self._journals())
        self.fail(message, error)

    def _journals(self) -> Mapping[int, Sequence[Collective]]:
        if (task := self._asked[0]) is None:
            return {}
        done = [box[0] if box else None for box in self._answers]
        return {
            rank: [*reply.calls, END] if isinstance(reply, Reply) else read_journal(self._files[rank], task)
            for rank, reply in enumerate(done)
        }

    def _laggard(self, late: Sequence[int]) -> str:
        journals = self._journals()
        for rank in late:
            for call in journals.get(rank, [])[-1:]:
                times = {other: sum(each[:3] == call[:3] for each in journals[other]) for other in call.ranks}
                for other in call.ranks:
                    if times[other] < times[rank]:  # the halves of a step make the same calls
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
        # Not from the current device, which the script or an earlier engine may have set to this rank's already.
        setup = placed(setup, local_rank, local_count)
        self.transport, self._member = setup.transport, Member()
        self._member.join(setup, rank, None, timeout, kind)
        self._control, patient = self._member.side_group(timeout), self._member.side_group(_UNTIMED)
        self._lead = setup.layout.pp - 1 - rank // setup.layout.tp  # tasks by which it runs ahead of the last stage
        self._waiting: deque[Task] = deque()
        self._done: deque[Reply] = deque()
        self._open = True
        try:
            self._shared(self._member.answer("load"), patient)
        except EngineError:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self.require_alive()
        return self._shared(self._member.answer(method, *arguments), self._control)

    def launch(self, task: Task) -> None:
        """Collectives of different sizes would crash or hang, so the tasks are compared first."""
        self.require_alive()
        work = hash(tuple((*step.q_lens.tolist(), -1, *step.token_ids.tolist()) for step in task.steps))
        extremes = torch.tensor([work, ~work], device="cpu")
        with self._in_step():
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX, self._control)
        if extremes[0] != ~extremes[1]:
            self.fail("the ranks were given different requests: under torchrun, all must make the same calls")
        self._waiting.append(task)

    def collect(self) -> list[Reply]:
        self.require_alive()
        while self._waiting and len(self._done) <= self._lead:
            with self._in_step():
                answer = self._member.answer("run", self._waiting.popleft())
            if isinstance(answer, EngineError):  # leaving closes the connections on which the others may wait
                self.fail(f"rank {distributed.get_rank()} {answer}", answer)
            self._done.append(answer)
        return self._shared(self._done.popleft(), self._control)

    def close(self) -> None:
        if self._open:
            while not self.failure and (self._waiting or self._done):
                self.collect()
            self._open, self._control = False, None  # a group keeps its connections as long as it is referred to
            self._member.leave(everything=bool(self.failure))

    def _shared(self, answer: Any, group: Any) -> list[Any]:
        answers: list[Any] = [None] * distributed.get_world_size()
        with self._in_step():
            distributed.all_gather_object(answers, packed(answer), group)
        return self.checked(list(map(pickle.loads, answers)))

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """For what the others do at the same time. A rank that leaves it halfway can never catch up."""
        try:
            yield
        except RuntimeError as error:
            self.fail(f"another rank has died or stalled: {error}")
        except BaseException as error:
            self.failure = RankFailed(f"rank {distributed.get_rank()} was interrupted by {type(error).__name__}")
            self.close()
            raise
