"""Results that hold nothing but what they show."""

from torch import Tensor
from torch.compiler import is_compiling

from harken.core.torch_internals import is_transformed


def hidden_bytes(x: Tensor) -> int:
    """How much more than ``x`` its storage holds. Pickling and `torch.save` write all of it."""
    return max(x.untyped_storage().nbytes() - x.nbytes, 0)


def compact(x: Tensor) -> Tensor:
    """``x``, or a copy if it is a view of something larger, such as other items' frames."""
    if is_compiling() or type(x) is not Tensor or is_transformed():
        return x
    return x.clone() if hidden_bytes(x) else x


def tight(x: Tensor) -> Tensor:
    """As `compact`, without a copy: the same memory, in a storage that begins and ends with it.

    The rest stays allocated, as the storage's attribute ``whole``.
    """
    if not (x.is_contiguous() and x.numel() and type(x) is Tensor and hidden_bytes(x)):
        return compact(x)
    whole, first = x.untyped_storage(), x.storage_offset() * x.itemsize
    storage = whole[first : first + x.nbytes]
    storage.whole = whole
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())
