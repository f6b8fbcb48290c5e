"""The fork server imports this first. Loading torch takes it seconds, during which it too must stop when asked."""

import os
import signal

_PARENT = os.getppid()

if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # without a traceback
# A timer, since a process that forks must have no thread. Its children do not inherit one.
signal.signal(signal.SIGALRM, lambda *_: os.getppid() == _PARENT or os._exit(0))
signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
