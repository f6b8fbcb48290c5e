from torch import Tensor


def as_if_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel reads if it takes the tensor's address and ignores its strides."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)
