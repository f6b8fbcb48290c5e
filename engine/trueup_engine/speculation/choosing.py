"""From `Engine`'s arguments to a speculator."""

from trueup_engine.errors import BadOption, Unsupported
from trueup_engine.spec import ModelSpec
from trueup_engine.speculation.drafts import Proposer
from trueup_engine.speculation.ngram import Ngram
from trueup_engine.speculation.speculator import Speculator

MOST_DRAFT_TOKENS = 63


def choose_speculator(
    choice: str | Proposer | None, tokens: int, branches: int, model: ModelSpec, deterministic: bool
) -> Speculator | None:
    if choice is None:
        return None
    if tokens > MOST_DRAFT_TOKENS:
        raise BadOption(f"draft_tokens must be at most {MOST_DRAFT_TOKENS}, not {tokens}")
    if deterministic and branches > 1:
        raise Unsupported("deterministic mode needs draft_branches=1: a branch's keys are summed in another order")
    if isinstance(choice, str) and choice.strip().lower() == "ngram":
        choice = Ngram(tokens, branches)
    if not isinstance(choice, Proposer):
        raise BadOption(f"speculate must be ngram or a Proposer, not {choice!r}")
    return Speculator(choice, tokens, branches > 1, model.vocab_size)
