"""Load what `save` wrote, or a published checkpoint."""

import os
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.interop.checkpoints import load_checkpoint
from harken.interop.checkpoints.files import Settings, parse_tokenizer
from harken.interop.speechbrain_layers import MARKER
from harken.store.budget import BuildBudget
from harken.store.description import build, plain_name, unwrapped
from harken.store.folder import INDEX, Saved, read_folder
from harken.store.hub import locate
from harken.store.migration import migrate


@overload
def load[M: nn.Module](
    name: str | os.PathLike[str],
    *,
    into: M,
    revision: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> M: ...
@overload
def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    classes: Sequence[type[nn.Module]] = (),
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> nn.Module: ...
def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    classes: Sequence[type[nn.Module]] = (),
    into: nn.Module | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Load a folder, or a name on the Hugging Face hub. No code from it is run.

    It takes what `save` wrote, and checkpoints of Parakeet, Nemotron, Wav2Vec2-Conformer and
    Whisper. The result is an ordinary module, in eval mode. That of a checkpoint is a `Recognizer`.

    Args:
        name: A folder, or a name such as ``"nvidia/parakeet-ctc-0.6b"``.
        revision: A branch, a tag or a commit on the hub.
        classes: Those of your own that the saved model holds.
        into: Fill this model with the weights that `save` wrote, and return it, in its own mode.
        device: By default the CPU.
        dtype: By default a saved model keeps its own, and a checkpoint becomes float32.
    """
    if not isinstance(classes, Sequence) or not all(
        isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes
    ):
        raise TypeError(f"classes must be a list of module classes, got {classes!r}")
    folder, name = locate(name, revision), os.fspath(name)
    if into is None and not (folder / INDEX).exists():
        return load_checkpoint(folder, name).to(device, dtype or torch.float32).eval()
    saved = read_folder(folder, name)
    model = restored(saved, name, into, classes)
    return model if device is None and dtype is None else model.to(device, dtype)


def restored(
    saved: Saved, name: str, into: nn.Module | None = None, classes: Sequence[type] = ()
) -> nn.Module:
    model = _built(saved, name, classes) if into is None else _filled(into, saved, name)
    migrate(unwrapped(model), saved.index)
    return model


def _built(saved: Saved, name: str, classes: Sequence[type]) -> nn.Module:
    index, weights, text = saved.index, saved.weights, saved.tokenizer
    if index["model"] is None:
        raise Unsupported(
            f"{name} has weights only, since {index['reason']}. Build the model, and pass into="
        )
    needed = index["model"].get("classes") if isinstance(index["model"], dict) else None
    given = [kind.__name__ for kind in classes]
    if isinstance(needed, list) and any(kind not in given for kind in needed):
        raise Unsupported(
            f"{name} holds classes that are not harken's. "
            f"Pass classes=[{', '.join(map(str, needed))}], or build the model and pass into="
        )
    try:
        with BuildBudget("it", len(weights)):
            model = build(
                index["model"], lambda: parse_tokenizer(text, index["tokenizer"], name), classes
            )
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        kind = Unsupported if isinstance(error, Unsupported) else ValueError
        raise kind(f"{index.source} does not describe a model: {error}") from None
    # Under all of its names a weight is one object, so shared weights stay shared.
    frozen = set(index["frozen"])
    for key in weights.keys() & dict(model.named_parameters(remove_duplicate=False)):
        weights[key] = nn.Parameter(weights[key])
    model.load_state_dict(_matched(model, index, weights, name), assign=True)
    for key, weight in model.named_parameters():
        weight.requires_grad_(key not in frozen)
    return model.eval()


def _filled(model: nn.Module, saved: Saved, name: str) -> nn.Module:
    check_instance("into", model, nn.Module, "the model that was saved")
    state = _matched(unwrapped(model), saved.index, saved.weights, name)
    unwrapped(model).load_state_dict(state)
    return model


def _matched(model: nn.Module, index: Settings, weights: dict[str, Any], name: str) -> Any:
    """Compare first, since PyTorch would copy the weights that fit before it refuses the rest."""
    weights |= {key: weights[first] for key, first in index["shared"].items() if first in weights}
    state = model.state_dict(keep_vars=True)
    weights = {plain_name(k): x for k, x in state.items() if k.endswith(MARKER)} | weights
    shapes = [{plain_name(k): list(x.shape) for k, x in side.items()} for side in (weights, state)]
    for key in shapes[0] | shapes[1]:
        stored, needed = (side.get(key, "missing") for side in shapes)
        if stored != needed:
            raise ValueError(f"{key} is {stored} in {name}, but {needed} in the model")
    matched = {key: weights[plain_name(key)] for key in state}
    firsts: dict[int, str] = {}
    for key, tensor in state.items():
        first = firsts.setdefault(id(tensor), key)
        if matched[first] is not matched[key] and not matched[first].equal(matched[key]):
            raise ValueError(
                f"{first} and {key} are one weight in the model, but differ in {name}. "
                "Build the model without tying them"
            )
    return matched
