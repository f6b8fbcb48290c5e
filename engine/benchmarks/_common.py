"""What the benchmarks share: their command lines, clocks and tables."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trueup_engine import EngineError


def command_line(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"trueup bench {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def positive(text: str) -> int:
    """An argument's type."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def require_cuda(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")


@contextmanager
def refusals(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Ends with a message, and no traceback, if the engine cannot run what was asked."""
    try:
        yield
    except (EngineError, torch.OutOfMemoryError) as error:
        parser.error(str(error))


def seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    work()
    return clock() - start


def print_row(*cells: str) -> None:
    """Of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")
