"""Classifiers of whole items and of frames."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from harken.core.checks import check_counts, check_instance
from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.module import ItemModule, Module, ResizingModule
from harken.core.packed import Packed, pack, select_frames
from harken.core.parts import apply, check_part, resizes
from harken.core.widths import check_joins, declared_dim, input_dim, output_dim
from harken.layers.basic import Dropout, Linear
from harken.layers.pooling import Pooling, PoolingName
from harken.layers.recurrent import RecurrentEncoder


class PooledEncoder(ItemModule):
    """A front end, an encoder and a pooling: one vector for each item.

    Args:
        encoder: Any encoder. One that gives a vector for each item takes no ``pooling``.
        frontend: Turns the input into the encoder's frames: an `Embedding`, subsampling, a layer
            that treats each frame alone, or a `torch.nn.Sequential` of those.
        pooling: A `Pooling`, or the name of its mode.
        dim: The width of the encoder's output, if it does not say.

    >>> encoder = PooledEncoder(
    ...     frontend=harken.Embedding(vocab_size=30, dim=8),
    ...     encoder=harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
    ... )
    >>> encoder(torch.randint(30, (2, 7)), [7, 3]).shape
    torch.Size([2, 8])
    """

    frontend: nn.Module | None
    encoder: nn.Module

    def __init__(
        self,
        *,
        encoder: nn.Module,
        frontend: nn.Module | None = None,
        pooling: PoolingName | Pooling = "mean",
        dim: int | None = None,
    ) -> None:
        super().__init__()
        add_encoder(self, frontend, encoder)
        self.dim: Any = output_dim(encoder, dim)
        self.pooling: Pooling | None = None
        if pooling != "mean" or not isinstance(encoder, ItemModule):
            check_gives_frames(encoder)
            self.pooling = pooling if isinstance(pooling, Pooling) else Pooling(mode=pooling)
            check_joins(encoder, self.pooling, ("encoder", "pooling"))
            _check_ends(encoder, self.pooling.mode)
            self.dim = self.pooling.output_dim(self.dim)

    def compute(self, x: Packed, context: Context) -> Tensor:
        masked = context.visibility.mask is not None or context.visibility.bias is not None
        subsampled = masked and resizes(self.frontend)
        if masked and not subsampled:
            x = _without_hidden_ends(x, context)
        x = apply(self.frontend, x, context)
        if (
            subsampled
            and not is_compiling()
            and _without_hidden_ends(x, context).layout.total < x.layout.total
        ):
            raise Unsupported(
                "the mask hides the last frames of an item, which the front end has already mixed "
                "into the others. For padding pass lengths"
            )
        y: Any = self.encoder(x, context=context)
        return y if self.pooling is None else self.pooling(y, context=context)


class Classifier(PooledEncoder):
    """A `PooledEncoder` and a head, which give ``[batch, classes]`` logits.

    Args:
        num_classes: The outputs of a linear head.
        head: Any other head, on ``[batch, features]``.
        dropout: Applied to the head's input.

    >>> model = Classifier(encoder=harken.RecurrentEncoder(hidden_dim=8), num_classes=3)
    >>> model(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 3])
    """

    def __init__(
        self,
        *,
        encoder: nn.Module,
        num_classes: int | None = None,
        frontend: nn.Module | None = None,
        pooling: PoolingName | Pooling = "mean",
        head: nn.Module | None = None,
        dropout: float = 0.1,
        dim: int | None = None,
    ) -> None:
        super().__init__(encoder=encoder, frontend=frontend, pooling=pooling, dim=dim)
        self.dropout, self.head = Dropout(dropout), make_head(self.dim, num_classes, head)
        self.dim = declared_dim(self.head)

    def compute(self, x: Packed, context: Context) -> Tensor:
        return classify(self.head, self.dropout(super().compute(x, context)))


class FrameClassifier(ResizingModule):
    """A `Classifier` without pooling, which gives logits for each of the encoder's frames.

    >>> model = FrameClassifier(encoder=harken.RecurrentEncoder(hidden_dim=8), num_classes=3)
    >>> logits, lengths = model(torch.randn(2, 5, 8), [5, 3])
    >>> logits.shape
    torch.Size([2, 5, 3])
    """

    frontend: nn.Module | None
    encoder: nn.Module
    _window_source = "encoder"

    def __init__(
        self,
        *,
        encoder: nn.Module,
        num_classes: int | None = None,
        frontend: nn.Module | None = None,
        head: nn.Module | None = None,
        dropout: float = 0.1,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        add_encoder(self, frontend, encoder)
        check_gives_frames(encoder)
        self.dropout = Dropout(dropout)
        self.head = make_head(output_dim(encoder, dim), num_classes, head)

    def compute(self, x: Packed, context: Context) -> Packed:
        y = self.encoder(apply(self.frontend, x, context), context=context)
        return apply(self.head, y.map(self.dropout), context)


def add_encoder(model: Module, frontend: nn.Module | None, encoder: nn.Module) -> None:
    check_instance("encoder", encoder, Module, "harken.TransformerEncoder(...)")
    check_joins(frontend, encoder, ("frontend", "encoder"))
    model.input_dim = input_dim(encoder if frontend is None else frontend)
    model.frontend, model.encoder = check_part("frontend", frontend), encoder


def check_gives_frames(encoder: nn.Module) -> None:
    if isinstance(encoder, ItemModule):
        raise TypeError(f"encoder must give frames, but a {type(encoder).__name__} pools them")


def _check_ends(encoder: nn.Module, mode: str) -> None:
    if not isinstance(encoder, RecurrentEncoder) or not mode.endswith("ends"):
        return
    if not encoder.bidirectional or encoder.merge != "concat":
        raise ValueError(
            f"pooling={mode!r} needs two directions side by side: bidirectional=True and "
            "merge='concat'. For one direction pass pooling='last'"
        )


def _without_hidden_ends(x: Packed, context: Context) -> Packed:
    """Take the frames after an item's last visible one for padding, which no convolution reads."""
    layout, visibility = x.layout, context.visibility
    visibility.check_shapes(layout, layout)
    if (visible := visibility.visible_frames(layout)) is None:
        return x
    ends = torch.zeros_like(x.lengths).scatter_reduce(
        0, layout.items, (layout.positions + 1) * visible, "amax"
    )
    shorter = select_frames(x, layout.positions < ends[layout.items])
    shorter.layout.padded_length = layout.padded_length
    return shorter


def make_head(dim: int, num_classes: int | None, head: nn.Module | None) -> nn.Module:
    if head is not None and num_classes is None:
        check_instance("head", head, nn.Module, "torch.nn.Linear(dim, classes)")
        check_part("head", head)
        if input_dim(head) not in (None, dim):
            raise ValueError(f"head must take {dim} features, got {input_dim(head)}")
        return head
    if head is not None or num_classes is None:
        raise TypeError("pass either num_classes=, for a linear head, or head=")
    check_counts(num_classes=num_classes)
    return Linear(dim, num_classes)


def classify(head: nn.Module, vectors: Tensor) -> Tensor:
    """Each vector is an item of one frame, so that harken's layers serve as heads too."""
    return apply(head, pack(vectors[:, None]), Context()).values
