"""`trueup verify` on what the tiny families lack: heads of 128, as in most real models, and several tokens per request
in a graph, as in verifying a draft.
"""

from collections.abc import Callable
from typing import Any

from trueup.errors import CannotRun
from trueup.leftovers import scratch_folder
from trueup.results import Result
from trueup.tiny import write_tiny
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup_engine import Engine
from trueup_engine.replay import Replay

DRAFT_TOKENS = 16


def verify_drafts(backend: str, device: str, dtype: str, make_engine: Callable[..., Engine] = Engine) -> Result:
    replays: list[Replay | None] = []

    def engine(*arguments: Any, **options: Any) -> Engine:
        made = make_engine(*arguments, **options, graph_tokens=DRAFT_TOKENS)
        replays.append(made.replay)
        return made

    with scratch_folder() as folder:
        # The ATB ops have no window.
        write_tiny("qwen2", folder, head_dim=128, use_sliding_window=backend != "ascend-atb")
        result = verify_here(Plan(str(folder), device, dtype, backend=backend), engine)
    buckets = replays[0].buckets if replays and replays[0] else {}
    if result.verdict == "pass" and not any(each.graph and key[0] > key[1] for key, each in buckets.items()):
        raise CannotRun("no step with several tokens per request was captured, so this would test nothing")
    return result
