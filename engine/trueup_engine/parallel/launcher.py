"""The parent of one machine's ranks, with a socket for each.

It imports the engine once and forks, so eight ranks start as fast as one. Unlike `multiprocessing`, it never runs the
caller's script again. When a rank or the caller ends, in whatever way, it ends all ranks, writes to `report`
which rank went first, and removes `folder`.
"""

import gc
import os
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from trueup_engine.kernels import interpreter
from trueup_engine.parallel.member import serve


def _become_rank(socket: int, others: tuple[int, ...]) -> NoReturn:
    try:
        for other in others:
            os.close(other)
        serve(Connection(socket))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main(folder: str, report: int, *sockets: int) -> None:
    if os.environ.get("TRITON_INTERPRET") == "1":  # the variable alone gives one that is wrong in bf16 and fp8
        interpreter.enable()
    gc.freeze()  # a rank collects after each engine, and would walk, and so copy, all of torch's objects
    ranks, lives = [], []
    for index, socket in enumerate(sockets):
        life, held = os.pipe()  # readable once its rank has gone
        if not (pid := os.fork()):
            _become_rank(socket, (report, *sockets[index + 1 :]))
        os.close(held)
        os.close(socket)
        ranks.append(pid)
        lives.append(life)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ended = []
    with suppress(KeyboardInterrupt):
        ended = wait([sys.stdin.fileno(), *lives])  # the caller holds the other end of standard input
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for rank, (pid, life) in enumerate(zip(ranks, lives, strict=True)):
        if life in ended:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            with suppress(OSError):
                os.write(report, f"rank {rank} {how}\n".encode())
    for pid, life in zip(ranks, lives, strict=True):
        if life not in ended:
            os.kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
