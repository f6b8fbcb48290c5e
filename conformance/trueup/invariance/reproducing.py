"""Plays a stored workload or history again."""

from dataclasses import replace
from typing import Any

from trueup.hardware import prepare_process
from trueup.invariance import STATE_MACHINE, Setup
from trueup.invariance.audit import Pools
from trueup.invariance.catalogue import PROPERTIES
from trueup.invariance.judging import judge
from trueup.invariance.machine import History
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Ask, Workload
from trueup.leftovers import scratch_folder
from trueup.violations import Violation


def replay_example(setup: dict[str, Any], group: str, case: dict[str, Any], in_process: bool) -> int:
    """The engine always runs in this process."""
    example: Workload | History
    if group == STATE_MACHINE:
        example = History(Pools(**case["pools"]), case["actions"])
    else:
        example = replace(Workload(**case), asks=tuple(Ask(**ask) for ask in case["asks"]))
    prepare_process(setup["device"])
    try:
        with scratch_folder() as folder:
            rig = Rig(Setup(**setup), folder)
            if isinstance(example, Workload):
                judge(rig, PROPERTIES[group], example)
            else:
                example.play(rig)
    except Violation as violation:
        print(f"FAIL {example.describe()}\n  {violation}\n{violation.detail}".rstrip())
        return 1
    print(f"PASS {example.describe()}")
    return 0
