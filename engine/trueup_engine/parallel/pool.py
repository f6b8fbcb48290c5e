"""Rank processes on this machine."""

import os
import queue
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self

from trueup_engine.errors import BadOption
from trueup_engine.options import require_positive

MOST_LOCAL_RANKS = 64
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
        ours, theirs = zip(*(socket.socketpair() for _ in range(size)), strict=True)
        report, reporting = os.pipe()
        passed = [reporting, *(each.fileno() for each in theirs)]
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **dict.fromkeys(_LOOPBACK, "lo")}
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "trueup_engine.parallel.launcher", *map(str, passed)],
            stdin=subprocess.PIPE,
            pass_fds=passed,
            env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # so that Ctrl-C reaches only the caller
        )
        os.close(reporting)
        for each in theirs:
            each.close()
        self._report = os.fdopen(report)
        self.connections = [Connection(each.detach()) for each in ours]
        # A rank that has stalled reads nothing, and must not block the caller.
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in ours]
        for pair in zip(self._outboxes, self.connections, strict=True):
            threading.Thread(target=_post, args=pair, daemon=True).start()
        self._end = weakref.finalize(self, _end, self._launcher, self._outboxes)

    @property
    def alive(self) -> bool:
        return self._end.alive and self._launcher.poll() is None

    def send(self, rank: int, message: bytes) -> None:
        self._outboxes[rank].put(message)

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


def _post(outbox: "queue.SimpleQueue[bytes | None]", connection: Connection) -> None:
    with connection:
        while (message := outbox.get()) is not None:
            with suppress(OSError):  # the reader finds that the rank has gone
                connection.send_bytes(message)


def _end(launcher: "subprocess.Popen[bytes]", outboxes: "list[queue.SimpleQueue[bytes | None]]") -> None:
    assert launcher.stdin
    launcher.terminate()
    launcher.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(10)
    with suppress(ProcessLookupError):  # if the launcher itself was killed, its ranks are still in its group
        os.killpg(launcher.pid, 9)
    launcher.wait()
    for outbox in outboxes:
        outbox.put(None)
