"""The requests with images that every check sends to a model that can see."""

from collections.abc import Sequence

from trueup.draws import Draws
from trueup.verifying.workload import Request, step_tokens
from trueup_engine.images import Image, ImagePrompt
from trueup_engine.spec import ModelSpec
from trueup_reference.parts import vision
from trueup_reference.rounding import round_to

_FIRST_ARRIVAL = 14  # the requests without images have ended by then
_NEW_TOKENS = 3


def draw_image(spec: ModelSpec, rows: int, columns: int, draws: Draws) -> vision.Image:
    """Noise of that many tokens, in values that every dtype holds."""
    grid = rows * spec.vision.merge, columns * spec.vision.merge
    values = draws.normal(grid[0] * grid[1], spec.vision.patch_values).astype(float)
    return vision.Image(round_to(round_to(values, "bf16"), "fp16"), grid)


def engine_prompt(tokens: list[int], images: Sequence[vision.Image]) -> list[int] | ImagePrompt:
    return ImagePrompt(tokens, [Image(each.patches, each.grid) for each in images]) if images else tokens


def image_requests(spec: ModelSpec, longest: int, page_size: int, draws: Draws) -> tuple[Request, ...]:
    """Four requests, or none for a model without a tower.

    In the first, a step ends inside the image. The second has two images that are encoded together: one tall, and one
    wide, whose last windows are partial. The third has its tokens and another second image, so the cache must not
    serve it there. The fourth has its images too, and takes a prefix that ends inside the second.
    """
    if not spec.vision:
        return ()
    token, side = spec.vision.image_token, min(spec.vision.window or 2, 4)

    def text(count: int) -> list[int]:
        return [each + (each >= token) for each in draws.integers(spec.vocab_size - 1, count).tolist()]

    tall, square = draw_image(spec, 3, 2, draws), draw_image(spec, 3, 3, draws)
    wide, other = (draw_image(spec, side + 1, side + 3, draws) for _ in range(2))
    cut = text(step_tokens(longest) - 4) + [token] * 9 + text(2)
    edge = -(-16 // page_size) * page_size  # of a page, six tokens into the wide image
    both = text(edge - 14) + [token] * 6 + text(2) + [token] * (side + 1) * (side + 3) + text(3)
    gap = _FIRST_ARRIVAL + 3 + len(both) // step_tokens(longest)
    requests = (
        Request("the request with a chunked image", cut, _FIRST_ARRIVAL, _NEW_TOKENS, len(cut) - 12, images=(square,)),
        Request("the request with two images", both, _FIRST_ARRIVAL + 2, _NEW_TOKENS, edge - 16, images=(tall, wide)),
        Request("the request with another image", both, gap + 1, _NEW_TOKENS, len(both) - 4, images=(tall, other)),
        Request("the request with cached images", both, gap + 3, _NEW_TOKENS, edge, images=(tall, wide)),
    )
    return tuple(each for each in requests if len(each.prompt) + _NEW_TOKENS <= spec.context_length)
