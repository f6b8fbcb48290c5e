"""Check (b) for a model with a vision tower: the tower's operations first, and then the decoder's on their results.

The engine files all of an image's patches under the image's digest, in the step that encoded it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from trueup.budgets.core import LIMIT
from trueup.budgets.model import Formats
from trueup.results import Finding, Record
from trueup.verifying.causes import likely_cause
from trueup.verifying.kinds import Evidence, expected_call, kind_of
from trueup.verifying.masks import mask_mistake
from trueup.verifying.operations import Inspection
from trueup.verifying.places import Place
from trueup.verifying.recording import Recording
from trueup.verifying.workload import Transcript
from trueup_engine.images import Image
from trueup_engine.parts.patches import record_name
from trueup_engine.parts.tower import DECLINED
from trueup_engine.spec import ModelSpec
from trueup_reference import Call, Model
from trueup_reference.parts import vision


def inspect_all(
    model: Model,
    spec: ModelSpec,
    recording: Recording,
    transcripts: Mapping[int, Transcript],
    formats: Formats,
    trace: Path,
) -> Inspection:
    if not any(each.images for each in transcripts.values()):
        return Inspection(model, spec, recording, transcripts, formats)
    tower = _TowerCheck(model, spec, formats)
    return _WithTower(tower, model, spec, recording, tower.run(transcripts, trace), formats)


class _WithTower(Inspection):
    def __init__(self, tower: "_TowerCheck", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tower = tower

    def records(self) -> list[Record]:
        return self._tower.records() + super().records()

    def findings(self) -> list[Finding]:
        return self._tower.findings() or super().findings()

    def sensitivity(self) -> str:
        place, used = max(self._tower.used.items(), key=lambda item: item[1])
        tower = f"{len(self._tower.used):,} operations of the tower, it is {used:,.0%}, at {_label(place)}"
        return f"{super().sensitivity()}. Of {tower}"


@dataclass(frozen=True, eq=False)
class _Encoding:
    """One image, as one lane's tower encoded it."""

    image: vision.Image
    digest: str
    transcript: Transcript  # the first that has it
    index: int  # among that transcript's images
    file: Any  # the step and rank, or None if there was none

    def read(
        self, place: Place, tensor: str, shape: tuple[int, ...], columns: slice | None = None
    ) -> np.ndarray | None:
        name = f"{record_name(self.digest, *place)}.{tensor}"
        if self.file is None or name not in self.file.keys():  # noqa: SIM118 (not a dict)
            return None
        values = self.file.get_tensor(name)[0].double().numpy()
        values = values[:, columns] if columns else values
        return values if values.shape == shape else None

    def companions(self, place: Place) -> list[tuple[np.ndarray, ...]]:
        """The keys and values of the other images of its batch."""
        own = record_name(self.digest, *place)
        ending = own.removeprefix(record_name(self.digest, None, "")[:-1]) + ".inputs.k"
        names = [name[:-1] for name in self.file.keys() if name.startswith("image.") and name.endswith(ending)]  # noqa: SIM118
        others = [name for name in names if not name.startswith(own)]
        return [tuple(self.file.get_tensor(name + each)[0].double().numpy() for each in "kv") for name in others]


def _label(place: Place) -> str:
    op = place[1].removeprefix("tower_")
    return f"the tower, {op}" if place[0] is None else f"tower block {place[0]}, {op}"


class _TowerCheck:
    def __init__(self, model: Model, spec: ModelSpec, formats: Formats) -> None:
        assert isinstance(model.decoder, vision.SeeingDecoder)
        self._model, self._spec, self._tower, self._formats = model, spec, model.decoder.tower, formats
        self._ops = {module: op for op, modules in spec.weight_names.items() for module in modules}
        self._columns: Counter[tuple[_Encoding, Place]] = Counter()  # of a fused result, those judged so far
        self.used: dict[Place, float] = {}  # in the order of execution
        self._wrong: dict[Place, list[tuple[_Encoding, Evidence]]] = {}
        self._stale: list[str] = []
        self._declined = False

    @np.errstate(all="ignore")  # the engine's values may be anything
    def run(self, transcripts: Mapping[int, Transcript], trace: Path) -> dict[int, Transcript]:
        """The transcripts, with each image as the engine encoded it."""
        files = [safe_open(file, framework="pt") for file in sorted(trace.glob("*.safetensors"))]
        lanes = {key: each.metadata()["lane"] for each in files for key in each.get_tensor("request_ids").tolist()}
        self._declined = any(f"{DECLINED}.rows" in each.keys() for each in files)  # noqa: SIM118
        encodings: dict[tuple[str, str], _Encoding] = {}
        keys: dict[int, list[tuple[str, str]]] = {request: [] for request in transcripts}
        for request, transcript in transcripts.items():
            for index, image in enumerate(transcript.images):
                key = lane, digest = lanes[request], Image(image.patches, image.grid).digest
                name = f"{record_name(digest, None, 'patch_embedding')}.outputs.out"
                file = next((each for each in files if each.metadata()["lane"] == lane and name in each.keys()), None)  # noqa: SIM118
                encodings.setdefault(key, _Encoding(image, digest, transcript, index, file))
                keys[request].append(key)
        self._stale = list(self._stale_prefixes(transcripts, keys))
        observers = [partial(self._observe, each) for each in encodings.values()]
        results = self._model.encode([each.image for each in encodings.values()], observers)
        encoded = {
            key: replace(each.image, encoded=rows) for (key, each), rows in zip(encodings.items(), results, strict=True)
        }
        return {
            key: replace(each, images=tuple(map(encoded.__getitem__, keys[key]))) for key, each in transcripts.items()
        }

    def records(self) -> list[Record]:
        shares = {_label(place): used for place, used in self.used.items()}
        shares["images in the prefix key"] = np.inf if self._stale else 0.0
        records = [Record(f"(b) {name}", "pass" if used <= 1 else "fail", used) for name, used in shares.items()]
        note = "the vision tower's attention ran on one of trueup's own backends instead"
        return records + [Record("the tower", "declined", note=note)] * self._declined

    @np.errstate(all="ignore")
    def findings(self) -> list[Finding]:
        if self._stale:
            return [Finding(f"images in the prefix key: {self._stale[0]}.", case="(b) images in the prefix key")]
        if not self._wrong:
            return []
        place, *others = [place for place in self.used if place in self._wrong]
        wrong = self._wrong[place]
        sentences = [self._cause(place, *wrong[0]), *self._worst_value(*wrong[0])]
        sentences.append(
            f"It is wrong for {len({each for each, _ in wrong})} of {len({each for each, _ in self._columns})} images"
        )
        detail = f"Also wrong on their own inputs: {'; '.join(map(_label, others[:12]))}" if others else ""
        return [Finding(f"{_label(place)}: {'. '.join(sentences)}.", case=f"(b) {_label(place)}", detail=detail)]

    def _stale_prefixes(self, transcripts: Mapping[int, Transcript], keys: Mapping[int, list[Any]]) -> Iterator[str]:
        """A prefix may come from the cache only if an earlier request had its tokens, and the images among them."""
        earlier: list[tuple[list[int], list[Any]]] = []
        for request, each in transcripts.items():
            spans = self._tower.layout(np.array(each.tokens), each.images)[0]
            inside, prefix = (
                keys[request][: sum(span.start < each.cached for span in spans)],
                each.tokens[: each.cached],
            )
            if inside and all(
                (tokens[: each.cached], own[: len(inside)]) != (prefix, inside) for tokens, own in earlier
            ):
                yield f"{each.name} got {each.cached} tokens from the cache that were computed with other images"
            earlier.append((each.tokens, keys[request]))

    def _observe(self, encoding: _Encoding, call: Call) -> Any:
        module = call.name if call.layer is None else self._tower.block_prefix.format("{layer}") + call.name
        place, results = (call.layer, self._ops.get(module, call.name)), []
        names = ("out",) if call.kind == "add" else kind_of(call).outputs
        for index, (name, expected) in enumerate(zip(names, expected_call(call, self._formats), strict=True)):
            columns = None
            if call.kind == "linear":
                start = self._columns[encoding, place]
                self._columns[encoding, place] += expected.value.shape[1]
                columns = slice(start, self._columns[encoding, place])
            actual = encoding.read(place, f"outputs.{name}", expected.value.shape, columns)
            used = np.inf if actual is None else float(expected.used(actual).max())
            self.used[place] = max(self.used.get(place, 0.0), used)
            if used > 1:
                evidence = Evidence(
                    call, encoding.transcript, index, name, expected, actual, partial(encoding.read, place)
                )
                self._wrong.setdefault(place, []).append((encoding, evidence))
            results.append(expected.value if actual is None else actual)
        return results[0] if len(results) == 1 else tuple(results)

    def _cause(self, place: Place, encoding: _Encoding, evidence: Evidence) -> str:
        tower, mask = self._tower, None
        if evidence.call.kind == "patch_attention" and evidence.actual is not None:
            cells = tower.patch_positions(encoding.image) // tower.merge // (self._spec.vision.window or 2**31)
            mask = mask_mistake(
                evidence, encoding.companions(place), np.unique(cells, axis=0, return_inverse=True)[1].ravel()
            )
        as_layers = replace(self._model.decoder, layers=tower.blocks, layer_prefix=tower.block_prefix)
        cause = mask or likely_cause(evidence, replace(self._model, decoder=as_layers), self._formats)
        return cause or "the result is outside its error budget"

    def _worst_value(self, encoding: _Encoding, evidence: Evidence) -> Iterator[str]:
        if (actual := evidence.actual) is None:
            return
        expected, (rows, columns) = evidence.expected, encoding.image.grid
        at = np.unravel_index(expected.used(actual).argmax(), actual.shape)
        row = f"{'patch' if len(actual) == rows * columns else 'token'} {at[0]}"
        element = "".join(f"head {head}, " for head in at[1:-1]) + f"channel {at[-1]}"
        yield (
            f"At {row} of image {encoding.index} ({rows} x {columns} patches) of {encoding.transcript.name},"
            f" {element} is {actual[at]:.5g}, not {expected.value[at]:.5g},"
            f" where rounding explains {LIMIT * expected.spread[at]:.2g}"
        )
