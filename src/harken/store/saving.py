"""Write a model's folder, all at once or not at all."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.core.files import locked
from harken.speech.tokenizer import is_tokenizer, to_json
from harken.store.description import description_of, plain_name, unwrapped
from harken.store.folder import FORMAT, INDEX, STORED, digest
from harken.store.migration import unshared_windows

_STAGING, _JOURNAL = ".saving-files", "journal"
_logger = logging.getLogger("harken")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Save a model, with its tokenizer, for `load`. A save that fails leaves the old one whole.

    Classes of your own are saved by name, for ``load(classes=...)``. A model that cannot be built
    again from its arguments is saved as weights, for ``load(into=...)``. The ``"harken"`` logger
    warns of both.
    """
    check_instance("model", model, nn.Module, "an encoder, or what harken.load returns")
    model, folder = unwrapped(model), Path(folder)
    weights, shared = _weights(model)
    frozen = [
        plain_name(name) for name, weight in model.named_parameters() if not weight.requires_grad
    ]
    index: dict[str, Any] = {"format": FORMAT, "shared": shared, "frozen": frozen}
    index["unshared_windows"] = unshared_windows(model)
    try:
        index["model"] = description_of(model)
    except Unsupported as reason:
        index |= {"model": None, "reason": str(reason)}
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".saving.lock"):
        _clean(folder)
        try:
            (folder / _STAGING).mkdir()
            _note(folder, _text(folder / INDEX))
            # Files are named after their contents, so the old ones stand until the index moves on.
            index["weights"] = _put(
                folder, "weights-{}.safetensors", lambda p: save_file(weights, p)
            )
            tokenizer: Any = getattr(model, "tokenizer", None)
            if is_tokenizer(tokenizer):
                index["tokenizer"] = _put(
                    folder, "tokenizer-{}.json", lambda p: p.write_bytes(to_json(tokenizer))
                )
            _put(folder, INDEX, lambda p: p.write_text(json.dumps(index, indent=1), "utf-8"))
        finally:
            _clean(folder)
    if index["model"] is None:
        advice = "To load it, build the model and pass into="
        _logger.warning("%s has weights only, since %s. %s", folder, index["reason"], advice)
    elif names := index["model"].get("classes"):
        _logger.warning("To load %s, pass classes=[%s]", folder, ", ".join(names))


def _put(folder: Path, name: str, write: Callable[[Path], object]) -> str:
    """Write a file aside, and move it in under ``name``, completed by its hash."""
    path = folder / _STAGING / "file"
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave it unreadable to others.
    write(path)
    path.chmod(mode)
    with path.open("rb+") as file:
        name = name.format(digest(file))
        os.fsync(file.fileno())
    _note(folder, name)
    path.replace(folder / name)
    return name


def _note(folder: Path, text: str) -> None:
    """Mark the files that ``text`` names as harken's, for `_clean` in this save or a later one."""
    with (folder / _STAGING / _JOURNAL).open("a", encoding="utf-8") as journal:
        journal.writelines(f"{name}\n" for name in STORED.findall(text))


def _clean(folder: Path) -> None:
    """Remove what saves, killed ones too, have written and the index does not name."""
    needed = set(STORED.findall(_text(folder / INDEX)))
    for staging in folder.glob(".saving-*"):
        if staging.name != _STAGING and not _is_from_first_release(staging):
            continue
        for name in set(STORED.findall(_text(staging / _JOURNAL))) - needed:
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(staging)


def _is_from_first_release(staging: Path) -> bool:
    """Its saves wrote one file at a time, in a temporary folder of a random name."""
    if not (staging.is_dir() and re.fullmatch(r"\.saving-\w{8}", staging.name)):
        return False
    return all(path.name == "file" or path.name.startswith(".tmp") for path in staging.iterdir())


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _weights(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and for its other names the first one."""
    weights, shared, firsts, storages = {}, {}, dict[int, str](), set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = plain_name(name)
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"safetensors holds only tensors, but {name} is {type(tensor).__name__}"
            )
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise ValueError(
                f"{name} is sharded or has no data. Gather the weights with PyTorch's "
                "get_model_state_dict, load them into a plain model, and save that"
            )
        if (first := firsts.setdefault(id(tensor), name)) != name:
            shared[name] = first
            continue
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        overlaps = storage in storages or tensor.nbytes != tensor.untyped_storage().nbytes()
        weights[name] = tensor.clone() if overlaps else tensor
        storages.add(storage)
    return weights, shared
