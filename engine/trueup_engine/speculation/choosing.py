"""From `Engine`'s arguments to a speculator."""

from pathlib import Path

from trueup_engine.checkpoint import locate
from trueup_engine.errors import BadCheckpoint, BadOption, Unsupported
from trueup_engine.layout import Layout
from trueup_engine.mesh import require_fit
from trueup_engine.small_files import read_json
from trueup_engine.spec import ModelSpec
from trueup_engine.speculation.drafter import Drafter
from trueup_engine.speculation.drafts import Proposer
from trueup_engine.speculation.heads import HeadSource
from trueup_engine.speculation.ngram import Ngram
from trueup_engine.speculation.speculator import Speculator

MOST_DRAFT_TOKENS = 63
_CHOICES = "speculate must be ngram, nextn, an EAGLE checkpoint or a Proposer"


def choose_speculator(
    choice: str | Path | Proposer | None, tokens: int, branches: int, model: ModelSpec, layout: Layout, exact: bool
) -> tuple[Speculator | None, HeadSource | None]:
    """`exact` is deterministic mode."""
    if choice is None:
        return None, None
    if not isinstance(choice, str | Path | Proposer) or choice == "":
        raise BadOption(f"{_CHOICES}, not {choice!r}")
    if tokens > MOST_DRAFT_TOKENS:
        raise BadOption(f"draft_tokens must be at most {MOST_DRAFT_TOKENS}, not {tokens}")
    if branches > tokens:
        raise BadOption(f"draft_branches must be at most draft_tokens, {tokens}, not {branches}")
    if exact and branches > 1:
        raise Unsupported("deterministic mode needs draft_branches=1: a branch's keys are summed in another order")
    word, head = choice.strip().lower() if isinstance(choice, str) else None, None
    if word == "ngram":
        choice = Ngram(tokens, branches)
    elif not isinstance(choice, Proposer):
        if layout.pp > 1:
            raise Unsupported(
                "a draft model cannot run with pp above 1: it needs the first stage's embedding and the last stage's "
                "features between any two steps, which would empty the pipeline; speculate=ngram can"
            )
        head = HeadSource() if word == "nextn" else _eagle(choice)
        require_fit(layout, head.read(model).model)
        choice = Drafter(tokens, branches)
    return Speculator(choice, tokens, branches > 1, model.vocab_size), head


def _eagle(path: str | Path) -> HeadSource:
    if isinstance(path, str) and "/" not in path and not Path(path).expanduser().exists():
        raise BadOption(f"{_CHOICES}, and there is no folder {path!r}")
    try:
        config = read_json(locate(path, weights=False) / "config.json")
        return HeadSource(locate(path, weights=True).resolve(), config)
    except BadCheckpoint as error:
        raise BadCheckpoint(f"cannot open the draft checkpoint: {error}") from None
