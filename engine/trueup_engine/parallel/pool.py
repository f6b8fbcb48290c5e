"""Rank processes on this machine."""

import os
import pickle
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from trueup_engine.errors import BadOption
from trueup_engine.options import require_positive

MOST_LOCAL_RANKS = 64
GONE = object()  # the last thing in a rank's inbox
_START = """import sys
sys.path[:] = {first!r} + sys.path + {last!r}
from trueup_engine.parallel.launcher import main
main(sys.argv[1], *map(int, sys.argv[2:]))"""
_LOOPBACK = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")


class RankPool:
    """Starting ranks takes seconds, so `Engine(ranks=pool)` can use the same ones as the engine before it."""

    def __init__(self, size: int) -> None:
        require_positive(size=size)
        if size > MOST_LOCAL_RANKS:
            raise BadOption(
                f"{size} ranks are more than the {MOST_LOCAL_RANKS} that one machine is given; use torchrun"
            )
        self.size, self.in_use = size, False
        self.folder = Path(tempfile.mkdtemp(prefix="trueup-ranks-"))  # it goes when the ranks do
        ours, theirs = zip(*(socket.socketpair() for _ in range(size)), strict=True)
        report, reporting = os.pipe()
        passed = [reporting, *(each.fileno() for each in theirs)]
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **dict.fromkeys(_LOOPBACK, "lo")}
        # The caller's path may begin with a user's folder, whose files must not stand in for libraries.
        start = _START.format(first=[str(Path(__file__).parents[2])], last=list(map(os.path.abspath, sys.path)))
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-c", start, self.folder, *map(str, passed)],
            stdin=subprocess.PIPE,
            pass_fds=passed,
            env=environment,
            start_new_session=True,  # so that Ctrl-C reaches only the caller
        )
        os.close(reporting)
        for each in theirs:
            each.close()
        self._report = os.fdopen(report)
        # Threads carry the messages. So a stalled rank cannot block the caller, a caller that pauses cannot block a
        # rank, and an interrupt cannot cut a message in two.
        self.inboxes: list[deque[Any]] = [deque() for _ in ours]
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in ours]
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        for each, inbox, outbox in zip(ours, self.inboxes, self._outboxes, strict=True):
            reading, writing = Connection(each.dup().detach()), Connection(each.detach())
            threading.Thread(target=_fetch, args=(inbox, self._bell, reading), daemon=True).start()
            threading.Thread(target=_post, args=(outbox, writing), daemon=True).start()
        self._end = weakref.finalize(self, _end, self._launcher, self._outboxes, self.folder)

    @property
    def alive(self) -> bool:
        return self._end.alive and self._launcher.poll() is None

    def send(self, rank: int, message: bytes) -> None:
        self._outboxes[rank].put(message)

    def wait(self, seconds: float) -> bool:
        """Whether anything has come to an inbox since the last call."""
        try:
            self._bell.get(timeout=seconds)
        except queue.Empty:
            return False
        while not self._bell.empty():
            self._bell.get()
        return True

    def post_mortem(self) -> str:
        """Once a connection has closed: which rank went first, and how."""
        with suppress(subprocess.TimeoutExpired):
            self._launcher.wait(10)
        self._end()
        return self._report.readline().strip() or "the ranks' parent process has ended"

    def close(self) -> None:
        self._end()
        self._report.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _fetch(inbox: "deque[Any]", bell: "queue.SimpleQueue[None]", connection: Connection) -> None:
    try:
        with connection, suppress(EOFError, OSError):
            while True:
                inbox.append(pickle.loads(connection.recv_bytes()))
                bell.put(None)
    finally:
        inbox.append(GONE)
        bell.put(None)


def _post(outbox: "queue.SimpleQueue[bytes | None]", connection: Connection) -> None:
    with connection:
        while (message := outbox.get()) is not None:
            with suppress(OSError):  # the reader finds that the rank has gone
                connection.send_bytes(message)


def _end(launcher: "subprocess.Popen[bytes]", outboxes: "list[queue.SimpleQueue[bytes | None]]", folder: Path) -> None:
    assert launcher.stdin
    launcher.terminate()
    launcher.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(10)
    with suppress(ProcessLookupError):  # if the launcher itself was killed, its ranks are still in its group
        os.killpg(launcher.pid, 9)
    launcher.wait()
    shutil.rmtree(folder, ignore_errors=True)
    for outbox in outboxes:
        outbox.put(None)
