"""Classification from several modalities."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import Lengths, check_instance, describe
from harken.core.masks import with_four_axes
from harken.core.module import ItemModule, Module
from harken.core.packed import Packed, as_packed, pack
from harken.core.parts import example_input
from harken.core.widths import output_dim
from harken.layers.basic import Dropout
from harken.layers.noise import ModalityDropout
from harken.models.classifiers import PooledEncoder, classify, make_head


class LateFusion(Module):
    """Encode each modality alone, and classify their concatenation.

    Args:
        encoders: A `PooledEncoder` for each name. Any other encoder is pooled by its mean.
        num_classes, head, dropout: As for `Classifier`.
        modality_dropout: A `ModalityDropout`.

    >>> model = LateFusion(
    ...     encoders={
    ...         "audio": harken.RecurrentEncoder(input_dim=3, hidden_dim=8),
    ...         "video": harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
    ...     },
    ...     num_classes=4,
    ... )
    >>> inputs = {"audio": torch.randn(2, 50, 3), "video": torch.randn(2, 6, 8)}
    >>> model(inputs, {"audio": [50, 31], "video": [6, 0]}).shape
    torch.Size([2, 4])
    """

    def __init__(
        self,
        *,
        encoders: Mapping[str, nn.Module],
        num_classes: int | None = None,
        head: nn.Module | None = None,
        dropout: float = 0.1,
        modality_dropout: ModalityDropout | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(encoders, Mapping) or not encoders:
            raise TypeError(f"encoders must map names to encoders, got {describe(encoders)}")
        self.encoders: Any = nn.ModuleDict()
        for name, encoder in encoders.items():
            pooled = _pooled(f"encoders[{name!r}]", encoder)
            try:
                self.encoders[name] = pooled
            except KeyError as error:
                raise ValueError(f"{name!r} cannot name a module: {error}. Rename it") from None
        if modality_dropout is not None:
            example = "harken.ModalityDropout(p=0.2)"
            check_instance("modality_dropout", modality_dropout, ModalityDropout, example)
            modality_dropout.check_names(encoders)
        self.modality_dropout, self.dropout = modality_dropout, Dropout(dropout)
        dim = sum(output_dim(encoder, None) for encoder in self.encoders.values())
        self.head = make_head(dim, num_classes, head)

    def forward(
        self,
        inputs: Mapping[str, Tensor | Packed | None],
        lengths: Mapping[str, Lengths | None] | None = None,
        *,
        masks: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Return ``[batch, classes]``. A missing modality counts as a vector of zeros.

        An item lacks a modality if its length there is zero, and a batch if it is None. With one
        encoder the batch may hold any others. With more, a name that has no encoder is refused
        if one that has is absent, since that looks like a misspelling. ``masks`` holds the
        ``mask=`` of some of the encoders.
        """
        given = self._pack(inputs, {} if lengths is None else lengths)
        masks = {} if masks is None else masks
        check_instance("masks", masks, Mapping, "{'text': mask}")
        if strays := [name for name in masks if name not in self.encoders]:
            raise ValueError(f"masks names {strays}, but the modalities are {list(self.encoders)}")
        size = next(iter(given.values())).layout.batch_size
        features, present = {}, []
        for name, encoder in self.encoders.items():
            # A missing modality runs on no frames, so that all processes stay in step.
            x = given[name] if name in given else _no_frames(encoder, size)
            mask = masks.get(name) if name in given else None
            vectors = encoder(x, mask=mask)
            present.append(x.lengths > 0)
            if mask is not None:  # One that hides all of an item is a length of zero.
                present[-1] = present[-1] & with_four_axes(mask).flatten(1).any(1).to(
                    x.layout.device
                )
            features[name] = torch.where(present[-1][:, None], vectors, 0.0)
        if self.modality_dropout is not None:
            features = self.modality_dropout(features, torch.stack(present, dim=1))
        return classify(self.head, self.dropout(torch.cat(list(features.values()), dim=1)))

    def _pack(self, inputs: Mapping[str, Any], lengths: Mapping[str, Any]) -> dict[str, Packed]:
        check_instance("inputs", inputs, Mapping, "{'audio': audio, 'text': tokens}")
        check_instance("lengths", lengths, Mapping, "{'audio': [50, 31], 'text': [6, 4]}")
        for name, encoder in self.encoders.items():
            encoder._check_frames(f"inputs[{name!r}]", inputs.get(name), encoder.input_dim)
        given = {
            name: as_packed(x, lengths.get(name), f"inputs[{name!r}]", f"lengths[{name!r}]")
            for name in self.encoders
            if (x := inputs.get(name)) is not None
        }
        absent = [name for name in self.encoders if name not in inputs]
        if not given or (absent and any(name not in self.encoders for name in inputs)):
            raise ValueError(
                f"inputs has {list(inputs)}, but the modalities are {list(self.encoders)}. "
                "Give at least one, and None for those that the batch lacks"
            )
        if strays := [name for name in lengths if name not in inputs and name not in self.encoders]:
            raise ValueError(f"lengths names {strays}, which inputs lacks")
        sizes = {name: x.layout.batch_size for name, x in given.items()}
        if any(size != next(iter(sizes.values())) for size in sizes.values()):
            raise ValueError(f"each modality needs every item, with no frames if missing: {sizes}")
        return given


def _pooled(name: str, encoder: nn.Module) -> nn.Module:
    check_instance(name, encoder, Module, "harken.RecurrentEncoder(...)")
    if getattr(encoder, "dim", None) is None:
        raise TypeError(
            f"{name} does not say how wide its output is. "
            "Wrap an encoder of frames in harken.PooledEncoder(encoder=..., dim=...)"
        )
    return encoder if isinstance(encoder, ItemModule) else PooledEncoder(encoder=encoder)


def _no_frames(encoder: Any, size: int) -> Packed:
    weight = next(encoder.parameters(), torch.empty(0))
    if (item := example_input(encoder)) is None:
        raise ValueError("an encoder does not say what it takes. Pass its modality with no frames")
    none = item.new_zeros(size, 0, *item.shape[1:])
    return pack(none.to(weight if none.is_floating_point() else weight.device))
