"""A prefill engine that prints its port, and sends itself a signal in the middle of its second handover."""

import os
import signal
import sys

from trueup_engine import PrefillEngine
from trueup_engine.disaggregation.link import Link

send, parts = Link._send, []


def fatal_send(link, group, header, payload):
    send(link, group, header, payload)
    parts.append(header["kind"])
    if parts.count("done") == 1 and header["kind"] == "part":
        os.kill(os.getpid(), signal.Signals[sys.argv[2]])


Link._send = fatal_send
with PrefillEngine(sys.argv[1], "cpu", pool_tokens=256) as engine:
    print(engine.address[1], flush=True)
    engine.serve()
