"""From each layout on disk to a `QuantisedMatrix`. Only a share's codes and scales are read."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from types import MappingProxyType

import torch
from torch import Tensor

from trueup_engine.checkpoint import FLOATS, TensorFiles
from trueup_engine.errors import BadCheckpoint
from trueup_engine.groups import Share
from trueup_engine.ops.quantised import LANES, QuantisedMatrix, pack
from trueup_engine.quantisation import Scheme

_BYTES = MappingProxyType({"e4m3": "F8_E4M3", "int8": "I8"})
_IN_ORDER = tuple(range(8))
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight neighbouring outputs lies in its int32
# Activations are not quantised, so what was calibrated for them is not needed.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale")


def read_quantised(
    files: TensorFiles, scheme: Scheme | None, module: str, rows: Share, columns: Share
) -> QuantisedMatrix | None:
    """None if the checkpoint leaves this module unquantised."""
    if scheme is None or scheme.layout == "mxfp4":
        return None
    leaf = {"bytes": "weight", "packed": "weight_packed"}.get(scheme.layout, "qweight")
    if f"{module}.{leaf}" not in files or (leaf == "weight" and files.stored_as(f"{module}.weight") in FLOATS):
        return None
    files.skip(f"{module}.{leaf}" for leaf in _OF_ACTIVATIONS)
    if scheme.layout == "bytes":
        return _read_bytes(files, scheme, module, rows, columns)
    return _read_nibbles(files, scheme, module, rows, columns)


def read_mxfp4(files: TensorFiles, name: str, expert: Share, rows: Share, columns: Share) -> QuantisedMatrix:
    """One expert. A block is 32 neighbouring inputs in 16 bytes, the low nibble first."""
    blocks = _covering(columns, 32)
    stored = files.raw(f"{name}_blocks", (expert, rows, blocks, 16), ("U8",))[0].flatten(1)
    exponents = files.raw(f"{name}_scales", (expert, rows, blocks), ("U8",))[0]
    if (exponents == 255).any():
        raise BadCheckpoint(f"tensor {name}_scales holds 255, which is NaN")
    codes = _nibbles(stored, _IN_ORDER[:2]).narrow(1, columns.start % 32, len(columns))
    return _grouped(codes, exponents, None, "e2m1", 32, columns)


def _covering(share: Share, size: int) -> Share:
    """The runs of `size` that the share touches."""
    return Share(share.start // size, -(-share.stop // size), -(-share.total // size))


def _nibbles(words: Tensor, places: Sequence[int]) -> Tensor:
    """Along the last axis, as uint8."""
    return torch.stack([(words >> 4 * place & 15).byte() for place in places], -1).flatten(-2)


def _read_bytes(files: TensorFiles, scheme: Scheme, module: str, rows: Share, columns: Share) -> QuantisedMatrix:
    codes = files.raw(f"{module}.weight", (rows, columns), (_BYTES[scheme.encoding],)).view(torch.uint8)
    if scheme.encoding == "e4m3" and (codes & 0x7F == 0x7F).any():
        raise BadCheckpoint(f"tensor {module}.weight holds NaN")
    # Despite its name, weight_scale_inv multiplies too.
    name = f"{module}.weight_scale" + ("_inv" if f"{module}.weight_scale_inv" in files else "")
    height, width = scheme.block[0] or rows.total, scheme.block[1] or columns.total
    if scheme.block == (None, None):
        scales = files.scalar(name).view(1, 1)
    else:
        scales = files.read(name, (_covering(rows, height), _covering(columns, width)), torch.float32)
    band = torch.arange(rows.start, rows.stop, device=files.device) // height - rows.start // height
    return _grouped(codes, scales[band], None, scheme.encoding, width, columns)


def _read_nibbles(files: TensorFiles, scheme: Scheme, module: str, rows: Share, columns: Share) -> QuantisedMatrix:
    def unpacked(leaf: str, shares: tuple[Share, Share], axis: int) -> Tensor:
        """A matrix of nibbles that has eight to an int32 along `axis`."""
        stored = [_covering(share, 8) if index == axis else share for index, share in enumerate(shares)]
        words = files.raw(f"{module}.{leaf}", stored, ("I32",)).movedim(axis, 1)
        nibbles = _nibbles(words, _AWQ_NIBBLES if scheme.layout == "awq" else _IN_ORDER)
        return nibbles.narrow(1, shares[axis].start % 8, len(shares[axis])).movedim(1, axis)

    width, packed = scheme.block[1] or columns.total, scheme.layout == "packed"
    membership = _read_membership(files, f"{module}.{'weight_g_idx' if packed else 'g_idx'}", columns, width)
    groups = _covering(columns if membership is None else Share.of(columns.total), width)
    if packed:
        if files.raw(f"{module}.weight_shape", (2,), ("I64", "I32")).tolist() != [rows.total, columns.total]:
            raise BadCheckpoint(f"tensor {module}.weight_shape must hold {[rows.total, columns.total]}")
        codes = unpacked("weight_packed", (rows, columns), 1)
        scales = files.read_as_stored(f"{module}.weight_scale", (rows, groups))
        middle = torch.full_like(scales, 8, dtype=torch.uint8)
        zeros = unpacked("weight_zero_point", (rows, groups), 0) if scheme.zero_points else middle
    else:
        codes = unpacked("qweight", (columns, rows), int(scheme.layout == "awq")).T
        scales = files.read_as_stored(f"{module}.scales", (groups, rows)).T
        zeros = (unpacked("qzeros", (groups, rows), 1).T + scheme.zero_offset) & 15
        _skip_empty_bias(files, f"{module}.bias", rows)
    if membership is None:
        return _grouped(codes, scales, zeros, "uint4", width, columns)
    return _sorted(codes, scales, zeros, membership, width)


def _skip_empty_bias(files: TensorFiles, name: str, rows: Share) -> None:
    """Some versions of AutoGPTQ save zeros as the bias of a layer that has none."""
    if name in files and not files.raw(name, (rows,), FLOATS, peek=True).any():
        files.skip([name])


def _read_membership(files: TensorFiles, name: str, columns: Share, width: int) -> Tensor | None:
    """Each column's group, unless groups are runs of neighbours."""
    if name not in files:
        return None
    groups, count = files.raw(name, (columns.total,), ("I32", "I64")).long(), _covering(columns, width).total
    if groups.min() < 0 or groups.max() >= count:
        raise BadCheckpoint(f"tensor {name} must hold groups from 0 to {count - 1}")
    plain = torch.equal(groups, torch.arange(columns.total, device=files.device) // width)
    return None if plain else groups[columns.start : columns.stop]


def _grouped(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, encoding: str, width: int, columns: Share
) -> QuantisedMatrix:
    """From [rows, columns] and [rows, groups]. Where the share starts inside a group, the groups are made smaller."""
    group = len(columns) if scales.shape[1] == 1 else gcd(width, columns.start)
    own = torch.arange(columns.start, columns.stop, group, device=codes.device) // width - columns.start // width
    words = pack(codes, 8 if encoding in _BYTES else 4)
    zeros = None if zeros is None else zeros.T[own].contiguous()
    return QuantisedMatrix(words, scales.T[own].contiguous(), zeros, encoding, group, len(columns))


def _sorted(codes: Tensor, scales: Tensor, zeros: Tensor, membership: Tensor, width: int) -> QuantisedMatrix:
    """Brings each group's columns together. A share holds unequal parts of the groups, which weights of 0 fill up."""
    counts = membership.bincount(minlength=scales.shape[1])
    group = width if (counts == width).all() else LANES
    runs = (counts + group - 1) // group
    owners, members = torch.repeat_interleave(runs), membership.argsort(stable=True)
    gaps = runs * group - counts
    places = torch.arange(len(members), device=codes.device) + (gaps.cumsum(0) - gaps)[membership[members]]
    filled = zeros[:, owners].repeat_interleave(group, 1)
    filled[:, places] = codes[:, members]
    order = members.new_zeros(filled.shape[1]).index_copy_(0, places, members)
    matrix = _grouped(filled, scales[:, owners], zeros[:, owners], "uint4", group, Share.of(len(order)))
    return replace(matrix, order=order)
