"""Compile the recurrent layers' kernels for Hopper with no GPU: a narrow head, or with `all` the real layers' too."""

import re
import sys

import compile_for_gpu as offline
from without_gpu import compile_in_place_of_launching

from trueup.case_ids import parse_case
from trueup.ops import load_operation
from trueup_engine.kernels.launchers.recurrent import KERNELS

LAYERS = [
    "delta_rule:tokens=3,dk=64,dv=32",
    "delta_rule:tokens=3,key_heads=16,group=2,dk=128,dv=128",
    "mamba2:tokens=3,group=32,dk=256,dv=128",
    "delta_rule:tokens=3,key_heads=32,dk=128,dv=128,per_channel=true",
    "mamba2:tokens=3,key_heads=8,group=16,dk=128,dv=64",
    "causal_conv:tokens=3,channels=8192",
    "causal_conv:channels=8192,bias=true",
    "gated_norm:groups=32,width=128",
]


def broken_descriptors(sass):
    """The high word of a wgmma descriptor is a constant plus zero. Triton 3.6's ptxas sometimes adds an address."""
    last = {}
    for operation, target, sources in re.findall(r"(\S+)\s+(UR\d+), ([^;]*);", sass):
        high = re.match(r"(UR\d+), (0x400000\w\w|-0x7ffff\w+|-0x3ffff\w+),", sources)
        if operation == "UIADD3.X" and high and last.get(high[1]) != ("UMOV", "URZ"):
            yield f"{operation} {target}, {sources}"
        last[target] = operation, sources.strip()


def check(kernel):
    print(kernel.name, kernel.metadata.shared, "shared,", offline.spilled_bytes(kernel), "spilled", flush=True)
    assert kernel.metadata.shared <= offline.CHIPS[90].shared_bytes
    assert not list(broken_descriptors(kernel.asm["sass"]))


def main(names):
    offline.main(90, [])  # sets the launch options
    compile_in_place_of_launching(check)
    for case in map(parse_case, names):
        operation = load_operation(case.op)
        arguments = operation.problem(case).arguments("cpu")
        KERNELS[case.op](**{name: arguments[name] for name in (*operation.required, *operation.optional)})


if __name__ == "__main__":  # usage: [all | CASE...]
    main(LAYERS if "all" in sys.argv else sys.argv[1:] or LAYERS[:1])
