"""Images through the engine: files as people save them, chunks, the prefix cache, and bad input."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.profiler import ProfilerActivity, profile
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.draws import Draws
from trueup.tiny import FAMILIES, write_tiny
from trueup.verifying.images import draw_image, engine_prompt
from trueup_engine import BadCheckpoint, BadRequest, Engine, Image, ImagePrompt, pools
from trueup_engine.backends.portable import TorchBackend
from trueup_engine.families import parse_config
from trueup_engine.parts import tower
from trueup_engine.pictures import Preprocessor
from trueup_reference import ModelError, load_model
from trueup_reference.families import read_decoder

PIL = pytest.importorskip("PIL.Image")
TOKEN = 258

# The settings of Qwen2-VL-7B-Instruct and Qwen2.5-VL-3B-Instruct.
SHARED = {"image_token_id": 151655, "video_token_id": 151656, "vision_token_id": 151654, "hidden_act": "silu"}
SHARED |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False}
SHARED |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
PATCHES = {"depth": 32, "num_heads": 16, "in_chans": 3, "patch_size": 14, "spatial_patch_size": 14}
PATCHES |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
# fmt: off
OLDER = SHARED | {
    "model_type": "qwen2_vl", "hidden_size": 3584, "intermediate_size": 18944, "max_position_embeddings": 32768,
    "max_window_layers": 28, "num_attention_heads": 28, "num_hidden_layers": 28, "num_key_value_heads": 4,
    "tie_word_embeddings": False, "vocab_size": 152064,
    "vision_config": PATCHES | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 3584},
}
NEWER = SHARED | {
    "model_type": "qwen2_5_vl", "hidden_size": 2048, "intermediate_size": 11008, "max_position_embeddings": 128000,
    "max_window_layers": 70, "num_attention_heads": 16, "num_hidden_layers": 36, "num_key_value_heads": 2,
    "tie_word_embeddings": True, "vocab_size": 151936,
    "vision_config": PATCHES | {
        "hidden_act": "silu", "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048,
        "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2,
    },
}
# fmt: on


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny("qwen2_5_vl", tmp_path_factory.mktemp("sees"))


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, "cpu", page_size=4, step_tokens=16, graphs=True) as engine:
        yield engine


def picture(width=37, height=22, mode="RGB"):
    noise = np.random.default_rng(width).integers(0, 256, (height, width, 4), np.uint8)
    return PIL.fromarray(noise).convert(mode)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def asking(*images, text="what?"):
    parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def drawn(spec, *sizes, seed=0):
    draws, tokens = Draws(seed, "images"), []
    for rows, columns in sizes:
        tokens += [TOKEN] * rows * columns + [rows, columns, 7]
    return tokens, [draw_image(spec, *size, draws) for size in sizes]


def test_chunks_prefixes_and_preemption_give_the_references_logits(folder, monkeypatch):
    monkeypatch.setattr(tower, "KEPT_TOKENS", 20)
    model = load_model(folder)
    with Engine(folder, "cpu", page_size=4, step_tokens=11, pool_tokens=72, graphs=True) as engine:
        cases = [drawn(engine.spec, *sizes) for sizes in ([(5, 3), (1, 1)], [(2, 7)], [(5, 3), (3, 4)], [(1, 1)])]
        cases.append(([1, TOKEN, 2], []))
        done = engine.generate([engine_prompt(*each) for each in cases], max_tokens=14, logits_from=9, ignore_eos=True)
    assert any(each.preemptions for each in done)
    for (tokens, images), each in zip(cases, done, strict=True):
        expected = model.logits(tokens + each.token_ids[:-1], images=images)[9:]
        assert np.abs(expected - each.logits.numpy()).max() < 1e-4


def test_an_image_is_encoded_once_and_keys_the_prefix_with_its_grid(engine, monkeypatch):
    traces = []
    monkeypatch.setattr(engine, "trace", traces.append)
    tokens, [image] = drawn(engine.spec, (4, 9), seed=1)
    same, turned, other = (image.patches, image.grid), (image.patches, image.grid[::-1]), (-image.patches, image.grid)
    prompts = [*(ImagePrompt(tokens, [Image(*each)]) for each in (same, same, turned, other)), tokens]
    assert [engine.generate([each], max_tokens=1)[0].cached_tokens for each in prompts] == [0, 36, 0, 0, 0]
    assert sum(record.op.endswith("patch_embedding") for trace in traces for record in trace.records) == 3


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen2_vl", {"embed_dim": 160, "mlp_ratio": 4}), ("qwen2_5_vl", {"hidden_size": 160, "intermediate_size": 427})],
)
def test_the_tower_stays_within_the_memory_that_is_kept_for_it(family, sizes, tmp_path, monkeypatch):
    """The published proportions, and a step with four batches of images."""
    monkeypatch.setattr(tower, "BATCH_TOKENS", 64)
    vision = FAMILIES[family].config["vision_config"] | sizes | {"num_heads": 2}
    with Engine(write_tiny(family, tmp_path, vision_config=vision), "cpu", "bf16", step_tokens=512) as engine:
        tokens, images = drawn(engine.spec, (8, 8), (4, 8), (8, 4), (8, 8), (7, 9))
        encode, peaks = engine.runner.model.tower.tower, []

        def measured(*arguments):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
                rows = encode(*arguments)
            events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            peaks.append(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())
            return rows

        measured.spec, engine.runner.model.tower.tower = encode.spec, measured
        engine.logits([engine_prompt(tokens, images)])
    assert len(peaks) == 4
    assert 0.5 < max(peaks) / (2 * encode.spec.working_values(64)) <= 1


def test_the_pools_leave_room_for_the_largest_image_and_for_encoded_ones():
    spec = parse_config(NEWER)
    tower_bytes, encoded = 2 * spec.vision.working_values(12_845_056 // 28**2), 2 * tower.KEPT_TOKENS * spec.hidden_size
    assert pools.working_bytes(spec, torch.bfloat16, step_tokens=256) >= tower_bytes + encoded


def test_tensors_may_have_the_names_that_transformers_holds_them_under(folder, engine, tmp_path):
    def longer(name):
        return f"model.{name}" if name.startswith("visual.") else name.replace("model.", "model.language_model.", 1)

    published = load_file(folder / "model.safetensors")
    renamed = {longer(name): tensor for name, tensor in published.items()}
    save_file(renamed, write_tiny("qwen2_5_vl", tmp_path) / "model.safetensors")
    tokens, images = drawn(engine.spec, (2, 3))
    right = load_model(folder).logits(tokens, images=images)
    assert np.array_equal(load_model(tmp_path).logits(tokens, images=images), right)
    with Engine(tmp_path, "cpu") as other:
        for _ in range(2):
            assert np.abs(other.logits([engine_prompt(tokens, images)])[0].numpy() - right).max() < 1e-4
            other.update_weights(renamed)
    save_file(renamed | {"model.norm.weight": published["model.norm.weight"] + 1}, tmp_path / "model.safetensors")
    for load, error in ((load_model, ModelError), (Engine, BadCheckpoint)):
        with pytest.raises(error, match=r"model\.norm\.weight.* under two names"):
            load(tmp_path)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_deterministic_mode_is_bitwise_alone_or_packed(tmp_path, family):
    def logits(step_tokens, first):
        with Engine(write_tiny(family, tmp_path), "cpu", deterministic=True, step_tokens=step_tokens) as engine:
            cases = [drawn(engine.spec, *each) for each in ([(3, 5)], [(1, 3), (5, 3)])]
            return engine.logits([engine_prompt(*each) for each in cases[first:]])[-1]

    assert torch.equal(logits(64, 0), logits(5, 1))


def test_a_backend_that_declines_the_tower_leaves_it_to_torch(folder, engine, caplog):
    class CausalOnly(TorchBackend):
        def unsupported(self, spec):
            return [] if spec.causal else ["only causal"]

        def plan(self, spec, *others):
            assert spec.causal
            return super().plan(spec, *others)

    prompt = engine.chat_prompt(asking(picture()))
    with Engine(folder, "cpu", backend=CausalOnly(), page_size=4, step_tokens=16) as picky:
        assert torch.equal(picky.logits([prompt])[0], engine.logits([prompt])[0])
    assert "declines the vision tower" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 3136, "max_pixels": 20000},
        {"size": {"shortest_edge": 9000, "longest_edge": 10**6}, "resample": 2, "image_mean": [0.5, 0.4, 0.3]},
    ],
)
def test_preprocessing_equals_transformers(tmp_path, settings):
    transformers, operations = pytest.importorskip("transformers"), pytest.importorskip("PIL.ImageOps")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    ours = Preprocessor.read(tmp_path, parse_config(OLDER).vision)
    theirs = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    exif = PIL.Exif()
    exif[0x0112] = 6
    files = [saved(picture(70 + index, 42, mode)) for index, mode in enumerate(("RGB", "RGBA", "L", "LA", "P", "1"))]
    files += [saved(picture(300, 130), "JPEG", exif=exif), saved(picture(90, 33, "CMYK"), "JPEG")]
    files += [saved(picture(1, 150).convert("P"), "GIF", transparency=0), saved(picture(84, 56, "RGBA"), "WEBP")]
    for file in files:
        expected, image = theirs(operations.exif_transpose(PIL.open(io.BytesIO(file)))), ours(file, 10**4)
        assert [1, *image.grid] == expected["image_grid_thw"][0].tolist()
        assert np.array_equal(image.values(2, torch.float32, "cpu"), expected["pixel_values"])


def test_bytes_paths_pil_images_and_ready_patches_are_alike(engine, tmp_path):
    grey = picture(mode="L")
    (path := tmp_path / "café.PNG").write_bytes(saved(grey))
    deep = saved(PIL.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    prompts = [engine.chat_prompt(asking(each)) for each in (saved(grey), path, str(path), grey, deep)]
    [image] = prompts[0].images
    assert {each.images[0].digest for each in prompts} == {image.digest}
    assert engine.tokenize(prompts[0]).count(TOKEN) == 15
    ready = ImagePrompt(prompts[0].token_ids, [Image(image.values(2, torch.float32, "cpu"), image.grid)])
    assert torch.equal(engine.logits([ready])[0], engine.logits(prompts[:1])[0])
    assert isinstance(engine.chat_prompt(asking()), list)


def test_bad_images_are_refused_with_the_cause(engine, tiny, tmp_path):
    file = saved(picture())
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + file[24:29]
    huge = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    for messages, cause in (
        (asking(file, b"not an image"), "image 1: it is not a file of these formats"),
        (asking(file[:200]), "image 0: it cannot be read"),
        (asking(huge), "9000 x 9000 pixels, above the limit"),
        (asking(picture(402, 2)), "at most 200 times"),
        (asking(tmp_path / "absent.png"), "No such file"),
        (asking(3), "not int"),
        (asking(*[picture(64, 64)] * 70), "the context has room for"),
        (asking(file, text="what is <pad>?"), "the text contains <pad>"),
        ([{"role": "user", "content": "<pad>"}], "the text contains <pad>"),
        ([{"role": "user", "content": [{"type": "video", "video": file}]}], "videos are not implemented"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}], "an image part looks like"),
    ):
        with pytest.raises(BadRequest, match=cause):
            engine.chat_prompt(messages)
    image = Image(np.zeros((8, 96)), (2, 4))
    for make, cause in (
        (lambda: ImagePrompt([TOKEN] * 3, [image]), "need 2 placeholders"),
        (lambda: ImagePrompt([TOKEN, 1, TOKEN], [image]), "not consecutive"),
        (lambda: ImagePrompt([TOKEN], [Image(np.zeros((4, 95)), (2, 2))]), "the model takes 96"),
        (lambda: ImagePrompt([TOKEN], [Image(np.zeros((4, 96)), (1, 4))]), "multiples of 2"),
        (lambda: ImagePrompt([TOKEN], [Image(np.full((4, 96), np.nan), (2, 2))]), "NaN"),
        (lambda: ImagePrompt([TOKEN], [file]), "not bytes"),
    ):
        with pytest.raises(BadRequest, match=cause):
            engine.submit(make())
    with Engine(tiny["qwen2"], "cpu") as blind:
        with pytest.raises(BadRequest, match="takes no images"):
            blind.chat_prompt(asking(file))
        with pytest.raises(BadRequest, match="takes no images"):
            blind.submit(ImagePrompt([TOKEN] * 2, [image]))


def test_published_configs():
    for config, parameters, windowed in ((OLDER, 8.29e9, 0), (NEWER, 3.75e9, 28)):
        spec, shapes = parse_config(config), read_decoder(config).shapes()
        assert parse_config(config | {"text_config": config}) == spec
        assert (spec.vision.patch_values, sum(spec.vision.windowed)) == (1176, windowed)
        stored = [shape for name, shape in shapes.items() if name != "lm_head.weight" or not spec.tied_head]
        assert sum(map(np.prod, stored)) == pytest.approx(parameters, rel=0.002)
    for rope in ({"mrope_section": [4, 4, 4]}, {"mrope_section": [3, 6, 7], "mrope_interleaved": True}):
        for read, error in ((parse_config, BadCheckpoint), (read_decoder, ModelError)):
            with pytest.raises(error, match=list(rope)[-1]):
                read({**FAMILIES["qwen2_vl"].config, "rope_parameters": rope})


def test_the_command_shows_the_image(folder, engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(picture()))
    [expected] = engine.generate([engine.chat_prompt(asking(path))], max_tokens=8, temperature=0)
    arguments = ["generate", str(folder), "what?", "--image", str(path), "--max-tokens", "8", "--device", "cpu"]
    assert CliRunner().invoke(build_app(), arguments).stdout_bytes.decode() == expected.text + "\n"


def test_the_server_shows_the_image(folder, engine):
    openai, server = pytest.importorskip("openai"), pytest.importorskip("trueup_engine.server")
    file = saved(picture(), "JPEG")
    [expected] = engine.generate([engine.chat_prompt(asking(file))], max_tokens=8, temperature=0)
    with (
        Engine(folder, "cpu") as served,
        server.serving(served, server.Settings("tiny")) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60) as client,
    ):

        def ask(data):
            image = {
                "type": "image_url",
                "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"},
            }
            messages = [{"role": "user", "content": [image, {"type": "text", "text": "what?"}]}]
            return client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, temperature=0)

        reply = ask(file)
        assert reply.choices[0].message.content == expected.text
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
        with pytest.raises(openai.BadRequestError, match="image 0"):
            ask(file[:100])
