"""One stored case with its arrays, and the safetensors file that holds a set of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from trueup.errors import CannotRun
from trueup.goldens.manifest import MANIFEST, Goldens, StoredCase
from trueup_reference.rounding import FORMATS

Arrays = dict[str, np.ndarray]
_TYPES = MappingProxyType(
    {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": FORMATS["bf16"]}
    | {"F8_E4M3": FORMATS["e4m3"], "F8_E5M2": FORMATS["e5m2"]}
    | {"I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U8": np.uint8, "BOOL": np.bool_}
)


@dataclass(frozen=True)
class Golden:
    case: StoredCase
    inputs: Arrays
    answers: Arrays
    budgets: Arrays

    def by_role(self) -> dict[str, Arrays]:
        return {"input": self.inputs, "answer": self.answers, "budget": self.budgets}


def pack(goldens: Iterable[Golden]) -> bytes:
    return save(
        {
            f"{golden.case.id}|{role}|{name}": np.ascontiguousarray(array)
            for golden in goldens
            for role, arrays in golden.by_role().items()
            for name, array in arrays.items()
        }
    )


def load(stored: Goldens, name: str) -> list[Golden]:
    contents, entry = stored.read(name), stored.sets[name]
    path = stored.folder / entry.tensors
    goldens = {case.id: Golden(case, {}, {}, {}) for case in entry.cases}
    try:
        for key, tensor in deserialize(contents[entry.tensors]):
            case, role, label = key.split("|")
            array = np.frombuffer(bytearray(tensor["data"]), _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
            goldens[case].by_role()[role][label] = array
    except (SafetensorError, ValueError, KeyError) as error:
        raise CannotRun(f"{path} does not hold the cases that {MANIFEST} lists: {error}") from None
    for golden in goldens.values():
        outputs = {output["name"] for output in golden.case.outputs}
        if not all(golden.by_role().values()) or not outputs <= golden.answers.keys() & golden.budgets.keys():
            raise CannotRun(f"{path} lacks tensors of the case {golden.case.id}")
    return list(goldens.values())
