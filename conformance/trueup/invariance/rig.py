"""The models and engines that the properties run on."""

import pkgutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from trueup.budgets.model import Formats
from trueup.errors import CannotRun, Unavailable
from trueup.harness.subject import Subject
from trueup.harness.targets import load_target
from trueup.invariance import Setup
from trueup.invariance.workloads import Workload
from trueup.precision import parse_precision
from trueup.tiny import FAMILIES, write_tiny
from trueup.verifying.choosing import makes_choices
from trueup_engine import Engine, RankPool, Unsupported
from trueup_engine.backends import Backend, FunctionBackend, load_backend
from trueup_engine.families import parse_config
from trueup_engine.spec import ModelSpec
from trueup_reference import load_model

_SPANS = ("sliding_window", "attention_chunk_size")


class Rig:
    """Keeps its checkpoints in `folder`. Each is the family's tiny one, with a workload's window or chunk."""

    def __init__(self, setup: Setup, folder: Path, ranks: RankPool | None = None) -> None:
        self.setup, self.ranks = setup, ranks
        self._folder = folder
        subject = Subject(setup.backend)
        function = load_target(subject)  # says why, if there is no such backend or it is not installed
        self.backend = load_backend(subject.target) if subject.is_backend else FunctionBackend(function)
        self.can_replay = self.backend.capturable or setup.device == "cpu"
        self.formats = Formats.named(setup.dtype, parse_precision(getattr(function, "precision", ())))
        if setup.family not in FAMILIES:
            raise CannotRun(f"unknown family {setup.family!r}; choose from {', '.join(FAMILIES)}")
        self._span_keys = [key for key in _SPANS if FAMILIES[setup.family].config.get(key)]

    @property
    def windowed(self) -> bool:
        return bool(self._span_keys)

    @cached_property
    def spec(self) -> ModelSpec:
        return parse_config(FAMILIES[self.setup.family].config)

    @property
    def recurrent(self) -> bool:
        return any(layer.mixer and layer.mixer.recurrent_state for layer in self.spec.layers)

    @cached_property
    def chooses(self) -> bool:
        """Whether the model makes discrete choices."""
        return makes_choices(load_model(self.checkpoint(Workload.window)))

    def checkpoint(self, window: int, *, exact: bool = False) -> Path:
        folder = self._folder / f"{window * self.windowed}-{exact}"
        if not folder.exists():
            settings: dict[str, Any] = dict.fromkeys(self._span_keys, window) | (
                {"rms_norm_eps": 1e-30} if exact else {}
            )
            write_tiny(self.setup.family, folder, 0, tie_word_embeddings=False, **settings)
            (folder / "tokenizer.json").unlink()
            if exact:
                _make_exact(folder / "model.safetensors")
        return folder

    def engine(self, checkpoint: Path, backend: Backend, kind: type[Engine] | None = None, **options: Any) -> Engine:
        engine_class, formats = kind or pkgutil.resolve_name(self.setup.engine), self.formats
        try:
            engine = engine_class(checkpoint, self.setup.device, formats.dtype, formats.kv_dtype, backend, **options)
        except Unsupported as error:
            raise Unavailable(str(error)) from None
        for layer, reason in engine.fallbacks.items():  # the properties need every layer, and graphs
            engine.close()
            raise Unavailable(f"backend {backend.name} cannot run layer {layer}: {reason}")
        return engine


def _make_exact(file: Path) -> None:
    """Logits that no order of summation changes, in any dtype, so that sampled tokens can be compared exactly.

    The layers add zero to an embedding of +-1, whose norm is 1. The head is +-1/8, so each partial sum is a multiple
    of 1/8 of at most 16, which bf16 holds.
    """
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if ".o_proj." in name or ".down_proj." in name:
            tensor[:] = 0
    tensors["model.norm.weight"][:] = 1
    for name, size in (("model.embed_tokens.weight", 1), ("lm_head.weight", 1 / 8)):
        tensors[name][:] = np.copysign(size, tensors[name])
    save_file(tensors, file)
