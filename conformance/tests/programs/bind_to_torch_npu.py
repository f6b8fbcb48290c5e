"""Binds the Ascend backends' calls to the schemas and meta kernels in a torch-npu wheel, which is only read.

It registers operators and mocks modules, so it needs a process of its own. The wheel's path is its argument.
"""

import ast
import inspect
import re
import sys
import zipfile
from itertools import product
from unittest.mock import MagicMock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from trueup.stand_in.graph import HOST_ARGUMENTS, Graph
from trueup.stand_in.library import OPS, UPDATABLE, StandIn
from trueup_engine.backends import AttentionSpec, Buffers, Ragged
from trueup_engine.backends.ascend.atb import AtbBackend
from trueup_engine.backends.ascend.fused import AscendBackend

wheel = zipfile.ZipFile(sys.argv[1])


def text(name):
    return wheel.read(f"torch_npu/{name}").decode("utf-8", "ignore")


npu, atb = torch.library.Library("npu", "FRAGMENT"), torch.library.Library("atb", "FRAGMENT")
custom = re.search(r"^custom:\n(.*?)^\w", text("csrc/aten/npu_native_functions_by_codegen.yaml") + "end", re.M | re.S)
for schema in re.findall(r"^[- ] func: (.*)", custom[1], re.M):
    npu.define(schema)
# The compiler has cut the ATB schemas into pieces, so they are transcribed. These ops have no meta kernels.
HEADS = "int num_kv_heads, int num_heads, float scale_value"
ATB = {
    "_npu_paged_attention": f"Tensor query, Tensor key_cache, Tensor value_cache, {HEADS}, Tensor block_table, "
    "Tensor context_lens, Tensor(a!) out, *, Tensor? workspace=None",
    "_npu_paged_attention_mla": f"Tensor query, Tensor key_cache, {HEADS}, Tensor block_table, Tensor context_lens, "
    "int mla_vheadsize, Tensor(a!) out",
    "_npu_flash_attention_qlens": "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    f"Tensor mask, Tensor seq_len, Tensor context_lens, {HEADS}, Tensor(a!) out",
    "_npu_reshape_and_cache": "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices",
}
for name, parameters in ATB.items():
    assert f"'{name}'" in text("op_plugin/atb/_atb_ops.py")
    atb.define(f"{name}({parameters}) -> ()")
    atb.impl(name, lambda *_, **__: None, "CompositeExplicitAutograd")

for module in ("torch_npu", "torch_npu.utils._error_code", "torch_npu.npu.utils", "torch_npu.npu._backends"):
    sys.modules[module] = MagicMock(
        get_soc_version=lambda: 220, get_cann_version=lambda *_: "9.1.0", ops_error=lambda _: ""
    )
meta_kernels = {"__name__": "meta_kernels"}
exec(text("op_plugin/meta/_meta_registrations.py"), meta_kernels)


def real(name):
    return getattr(torch.ops.atb if name.startswith("_") else torch.ops.npu, name).default


# The stand-in has the real names, order and defaults.
for name, imitation in OPS.items():
    theirs = {argument.name: argument for argument in real(name)._schema.arguments}
    ours = inspect.signature(imitation).parameters
    assert list(ours) == [each for each in theirs if each in ours], name
    for key, argument in theirs.items():
        if key in ours:
            default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
            assert ours[key].default == default, (name, key)
            assert (ours[key].kind is inspect.Parameter.KEYWORD_ONLY) == argument.kwarg_only, (name, key)
        else:
            assert argument.has_default_value(), (name, key)

# Which names a graph's update reaches, and in which ops.
handlers = "".join(text(name.removeprefix("torch_npu/")) for name in wheel.namelist() if "_npugraph_handlers/" in name)
updates = {}
for name in OPS:
    found = re.search(rf'"{name}\.default": (\[.*?\])', handlers, re.S)
    if found:
        updates[name] = {key for _, _, key in ast.literal_eval(found[1])}
assert set(updates) == set(UPDATABLE)

classes = {node.name: node for node in ast.parse(text("npu/graphs.py")).body if isinstance(node, ast.ClassDef)}
for owner, method, imitation in (("graph", "__init__", Graph.capturing), ("NPUGraph", "update", Graph.update)):
    (function,) = (node for node in classes[owner].body if getattr(node, "name", "") == method)
    assert set(inspect.signature(imitation).parameters) <= {argument.arg for argument in function.args.args}
assert "def get_soc_version" in text("npu/_backends.py")


class Bound(StandIn):
    """Each call also goes to the real schema, with the device's tensors on `meta`, and must give the same shapes."""

    def call(self, name, keywords):
        on_meta = {
            key: value.to("meta") if isinstance(value, torch.Tensor) and key not in HOST_ARGUMENTS else value
            for key, value in keywords.items()
        }
        theirs = real(name)(on_meta.pop("self"), **on_meta) if "self" in on_meta else real(name)(**on_meta)
        ours = super().call(name, keywords)
        compared = 1 if name in UPDATABLE and not keywords.get("return_softmax_lse") else None
        for a, b in zip(tree_leaves(ours)[:compared], tree_leaves(theirs)[:compared], strict=True):
            assert a is b is None or (a.shape, a.dtype) == (b.shape, b.dtype), (name, a.shape, b.shape)
        return ours


library, cpu, layouts = Bound(), torch.device("cpu"), set()
heads = [(4, 2, 128, 128), (4, 2, 80, 80), (2, 2, 64, 64), (2, 2, 192, 128), (12, 1, 576, 512)]
options = [{}, {"window": 5}, {"return_lse": True}, {"causal": False}]
for backend, sizes, option, new, static in product(
    (AscendBackend(library, "cpu"), AtbBackend(library, "cpu")), heads, options, (1, 3), (False, True)
):
    spec = AttentionSpec(*sizes, 128, torch.bfloat16, torch.bfloat16, cpu, 0.1, **option)
    if backend.unsupported(spec):
        continue
    batch = Ragged(np.int32([new, 1, 0]), np.int32([9, 130, 0]), np.int32([[1, 0], [2, 3], [0, 0]]), 3 * new, None, 5)
    plan = backend.plan(spec, batch, Buffers(cpu, static=static))
    shapes = (3 * new, spec.q_heads, spec.dk), (5, 128, spec.kv_heads, spec.dk), (5, 128, spec.kv_heads, spec.dv)
    backend.run(plan, *(torch.ones(shape, dtype=spec.dtype) for shape in shapes))
    for arguments in backend.host_arguments(plan) or ():
        assert set(arguments) in updates.values()
    layouts.add(getattr(plan, "options", {}).get("input_layout"))

    x, cache = torch.ones(3, 2, 64, dtype=spec.dtype), torch.ones(2, 128, 2, 64, dtype=spec.dtype)
    backend.ops.rmsnorm(x, x[0, 0], 1e-5, None if static else x)
    backend.ops.gated_activation(x[0])
    backend.ops.cache_write(x, x, cache, cache.clone(), torch.arange(3))
assert set(library.calls) == set(OPS) and layouts >= {"TND", "BSND"}
print(f"bound {library.calls.total()} calls")
