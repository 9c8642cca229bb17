"""A device without hardware. It computes on the CPU, refuses mixed devices, and counts waits."""

import contextlib
import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE = torch.device("meta")

aten = torch.ops.aten
_READS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.unique_consecutive,
    aten.bincount,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("a simulated tensor was used outside simulate()")

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if self.is_leaf and self.requires_grad
            else copy
        )

    def __repr__(self):
        return f"Remote({self.held})"


class _Device(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.blocking_copies = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operator = kwargs or {}, func.overloadpacket
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        remote = any(isinstance(x, Remote) for x in tensors)
        local = [x for x in tensors if not isinstance(x, Remote) and x.dim()]
        there = kwargs["device"] == DEVICE if kwargs.get("device") else remote
        if not (remote or there):
            return func(*args, **kwargs)
        if not there or operator in _READS or self._selects(operator, args):
            self.reads.append(_place())
        elif local and operator in (aten._to_copy, aten.copy_, *_INDEXING):
            self.blocking_copies += [] if kwargs.get("non_blocking") else [_place()]
        elif local and remote:
            raise RuntimeError(f"{func} got tensors of two devices")
        inner, options = pytree.tree_map_only(Remote, lambda x: x.held, (args, kwargs))
        result = func(*inner, **options | ({"device": "cpu"} if "device" in options else {}))
        if not there:
            return result
        result = pytree.tree_map_only(torch.Tensor, Remote, result)
        return return_and_correct_aliasing(func, args, kwargs, result)

    def _selects(self, operator, args):
        """Whether the result's size depends on the data."""
        return operator is aten.index and any(
            x is not None and x.dtype == torch.bool for x in args[1]
        )


class _Literals(TorchFunctionMode):
    """PyTorch makes no data for Python's numbers on the meta device, so make them on the host."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            return func(*args[:2], args[0].new_full((), args[2]))
        if (
            func is torch.Tensor.__getitem__
            and isinstance(args[0], Remote)
            and type(args[1]) is list
        ):
            return args[0][torch.tensor(args[1], dtype=torch.long)]
        return func(*args, **kwargs)


def _place():
    frames = [frame for frame in traceback.extract_stack() if "/harken/" in frame.filename]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "the test"


@contextlib.contextmanager
def simulate():
    """Within it, ``DEVICE`` holds data. It lists ``reads`` and ``blocking_copies``."""
    with _Literals(), _Device() as device:
        yield device
