"""Draws a family, a layout that it can take, a dtype and uneven loads."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from hypothesis import strategies

from trueup.layouts import MOST_RANKS
from trueup.running.matrix import DTYPES
from trueup.tiny import FAMILIES
from trueup.verifying.plan import TINY, Plan
from trueup_engine import BadOption
from trueup_engine.families import parse_config
from trueup_engine.layout import Layout
from trueup_engine.mesh import require_fit

LOADS = (0, 1, 6)


def why_not(family: str, layout: str) -> str | None:
    """The rule that this layout breaks for a tiny family, if any."""
    try:
        require_fit(Layout.parse(layout), parse_config(FAMILIES[family].config))
    except BadOption as error:
        return str(error)
    return None


@strategies.composite
def plans(draw: strategies.DrawFn, base: Plan) -> Plan:
    def one_of(*values: Any) -> strategies.SearchStrategy[Any]:
        return strategies.sampled_from(values)

    family = draw(one_of(*FAMILIES))
    shapes = [(tp, pp) for tp in (1, 2, 4, 8) for pp in (1, 2, 3) if 1 < tp * pp <= MOST_RANKS]
    tp, pp = draw(one_of(*((tp, pp) for tp, pp in shapes if not why_not(family, f"tp={tp},dp={tp},pp={pp}"))))
    divisors, layout = [size for size in (1, 2, 4, 8) if size <= tp], f"tp={tp},pp={pp}"
    choices: dict[str, list[Any]] = {
        "dp": divisors,
        "ep": divisors,
        "redundant": [0, 2, 8],
        "rebalance": [0, 5],
        "dense": [0, *divisors],
        "overlap": ["off", "on"],
        "padding": ["sum", "max"],
        "head": ["group", "all"],
    }
    for name, values in choices.items():
        layout = draw(one_of(*(each for value in values if not why_not(family, each := f"{layout},{name}={value}"))))
    parsed = Layout.parse(layout)
    loads = draw(strategies.lists(one_of(*LOADS), min_size=parsed.dp, max_size=parsed.dp).filter(any))
    drawn = {"dtype": draw(one_of(*DTYPES)), "seed": draw(strategies.integers(0, 2**16))}
    return replace(base, model=TINY + family, layout=str(parsed), loads=",".join(map(str, loads)), **drawn)


def simpler(plan: Plan) -> Iterator[Plan]:
    """With one setting of the layout left out, or with the usual requests."""
    settings = str(plan.layout).split(",")
    for field in reversed(fields(Layout)):
        rest = ",".join(each for each in settings if not each.startswith(f"{field.name}="))
        if rest and rest != plan.layout and not why_not(plan.model.removeprefix(TINY), rest):
            yield replace(plan, layout=rest, loads="" if field.name == "dp" else plan.loads)
    if plan.loads:
        yield replace(plan, loads="")
