"""Calibrated scales of an fp8 cache: value = stored x scale."""

import re

from torch import Tensor

from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadCheckpoint

# Under a layer's attention module. Each tool has names of its own.
_KEYS = re.compile(r"\w+\.(k_scale|kv_scale|k_proj\.(k|output)_scale)")
_VALUES = re.compile(r"\w+\.(v_scale|kv_scale|v_proj\.(v|output)_scale)")
_OF_ACTIVATIONS = re.compile(r"\w+\.(q_scale|q_proj\.(q|output)_scale|prob_(output_)?scale)")


def read_cache_scales(files: TensorFiles, layer_prefix: str) -> tuple[Tensor, Tensor] | None:
    """Of keys and of values, as float32 scalars. None if the checkpoint has none for this layer."""
    names = files.names_under(layer_prefix)
    keys, values, unneeded = (
        [name for name in names if pattern.fullmatch(name, len(layer_prefix))]
        for pattern in (_KEYS, _VALUES, _OF_ACTIVATIONS)
    )
    if not keys and not values:
        return None
    if len(keys) != 1 or len(values) != 1:
        found = ", ".join(keys + values)
        raise BadCheckpoint(f"a cache needs one scale for keys and one for values, but the checkpoint has {found}")
    files.skip(unneeded)
    k_scale, v_scale = files.scalar(keys[0]), files.scalar(values[0])
    for name, scale in ((keys[0], k_scale), (values[0], v_scale)):
        if scale <= 0:
            raise BadCheckpoint(f"tensor {name} is {float(scale)}, but a cache's scale must be positive")
    return k_scale, v_scale
