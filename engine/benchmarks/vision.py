"""Time to the first token of a prompt with images, beside transformers.

The tower has the published sizes and random weights. The decoder is one small layer, so nearly all the time is the
tower's. docs/reference/benchmarks.md gives the method.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from _common import command_line, positive, seconds
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

from trueup.leftovers import scratch_folder
from trueup_engine import Engine, Image, ImagePrompt
from trueup_engine.parts.patches import Packing

TOKEN = 1
TEXT = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": 2, "eos_token_id": 2}
TOWERS = {"qwen2_vl": {"hidden_size": 512}, "qwen2_5_vl": {"hidden_size": 1280, "out_hidden_size": 512}}
MOST_ERROR = 0.1  # between the two sets of logits, as a share of their size; both round to the dtype


def best_seconds(run: Callable[[], Any], repeats: int, device: str) -> float:
    """On a CPU this is the process's own time, which other processes disturb less."""
    run()  # compiles
    return min(seconds(run, time.process_time if device == "cpu" else time.perf_counter) for _ in range(repeats))


def operations(tower: Any, images: list[Image]) -> float:
    """Of the blocks' products and attention."""
    packing = Packing(images, tower.merge, tower.window)
    weights = tower.width * (4 * tower.width + (2 + tower.gated) * tower.mlp_width)
    lengths = [packing.window_lengths if each else packing.image_lengths for each in tower.windowed]
    return float(sum(2 * weights * each.sum() + 4 * tower.width * (each**2).sum() for each in lengths))


def product_rate(dtype: torch.dtype, device: str) -> float:
    size, count = (1024, 2) if device == "cpu" else (8192, 10)
    x = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * count * size**3 / best_seconds(lambda: [x @ x for _ in range(count)][-1][0, 0].item(), 3, device)


def ours(engine: Engine, prompt: ImagePrompt) -> Tensor:
    engine.evict()
    assert engine.runner.model.tower
    engine.runner.model.tower.kept.clear()
    [done] = engine.generate([prompt], max_tokens=0, logits_from=len(prompt) - 1)
    assert done.logits is not None
    return done.logits[-1]


@torch.inference_mode()
def theirs(model: Any, prompt: ImagePrompt) -> Tensor:
    ids = torch.tensor([prompt.token_ids], device=model.device)
    pixels = torch.cat([torch.from_numpy(each.patches).to(model.device) for each in prompt.images])
    grids = torch.tensor([[1, *each.grid] for each in prompt.images], device=model.device)
    result = model(ids, pixel_values=pixels, image_grid_thw=grids, mm_token_type_ids=(ids == TOKEN).int())
    return result.logits[0, -1].float().cpu()


def main() -> None:
    parser = command_line("vision", __doc__)
    parser.add_argument("--family", choices=TOWERS, nargs="+", default=list(TOWERS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend")
    parser.add_argument("--depth", type=positive, default=32, help="blocks of the tower")
    parser.add_argument("--images", nargs="+", default=["16x16", "36x36", "8x8,20x12,9x31,16x16"], help="in tokens")
    parser.add_argument("--repeats", type=positive, default=3)
    given = parser.parse_args()
    dtype = torch.float32 if given.device == "cpu" else torch.bfloat16
    limit = product_rate(dtype, given.device)
    for family in given.family:
        tower = TOWERS[family] | {"depth": given.depth}
        config = AutoConfig.for_model(family, text_config=dict(TEXT), vision_config=tower, image_token_id=TOKEN)
        torch.manual_seed(0)
        with torch.device(given.device):
            model = AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()
        with scratch_folder() as folder:
            model.save_pretrained(folder)
            engine = Engine(folder, given.device, dtype, backend=given.backend, pool_tokens=1 << 15)
        for sizes in given.images:
            grids = [[2 * int(side) for side in each.split("x")] for each in sizes.split(",")]
            images = [Image(torch.randn(rows * columns, 1176), (rows, columns)) for rows, columns in grids]
            prompt = ImagePrompt(
                [token for each in images for token in [TOKEN] * (len(each.patches) // 4) + [3]], images
            )
            runs = partial(ours, engine, prompt), partial(theirs, model, prompt)
            got, expected = (run() for run in runs)
            if not (error := float((got - expected).norm() / expected.norm())) < MOST_ERROR:
                raise SystemExit(
                    f"{family}, {sizes}: the logits differ from transformers' by {error:.2g} of their size"
                )
            own, peer = (best_seconds(run, given.repeats, given.device) for run in runs)
            share = operations(engine.spec.vision, images) / own / limit
            print(
                f"{family} {sizes}: {own * 1e3:,.1f} ms, {share:.0%} of a square product's rate;"
                f" transformers {peer * 1e3:,.1f} ms; logits differ by {error:.1e}",
                flush=True,
            )
        engine.close()


if __name__ == "__main__":
    main()
