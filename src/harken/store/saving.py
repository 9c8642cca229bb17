"""Write a model's folder, all at once or not at all."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.store.description import description_of, is_tokenizer, plain_name, unwrapped

FORMAT, INDEX = 1, "harken.json"
STORED = re.compile(r"(weights-[0-9a-f]{12}\.safetensors|tokenizer-[0-9a-f]{12}\.json)")


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Save a model, with its tokenizer, for `load`. A save that fails leaves the old one whole.

    A model that holds classes or functions of your own is saved as weights, for ``into=``.
    """
    check_instance("model", model, nn.Module, "an encoder, or what harken.load returns")
    model, folder = unwrapped(model), Path(folder)
    weights, shared = _weights(model)
    frozen = [
        plain_name(name) for name, weight in model.named_parameters() if not weight.requires_grad
    ]
    index: dict[str, Any] = {"format": FORMAT, "shared": shared, "frozen": frozen}
    try:
        index["model"] = description_of(model)
    except Unsupported as reason:
        index |= {"model": None, "reason": str(reason)}
    folder.mkdir(parents=True, exist_ok=True)
    old = (folder / INDEX).read_text("utf-8", "replace") if (folder / INDEX).exists() else ""
    # Files are named after their contents, so the old ones stand until the index moves on.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:

        def put(name: str, write: Callable[[Path], object]) -> str:
            path = Path(scratch) / "file"
            path.touch()
            mode = path.stat().st_mode  # safetensors would leave it unreadable to others.
            write(path)
            path.chmod(mode)
            with path.open("rb+") as file:
                name = name.format(hashlib.file_digest(file, "sha256").hexdigest()[:12])
                os.fsync(file.fileno())
            path.replace(folder / name)
            return name

        index["weights"] = put("weights-{}.safetensors", lambda path: save_file(weights, path))
        if is_tokenizer(tokenizer := getattr(model, "tokenizer", None)):
            index["tokenizer"] = put("tokenizer-{}.json", lambda path: tokenizer.save(str(path)))  # type: ignore[union-attr]
        put(INDEX, lambda path: path.write_text(json.dumps(index, indent=1), "utf-8"))
    for name in set(STORED.findall(old)) - {index["weights"], index.get("tokenizer")}:
        (folder / name).unlink(missing_ok=True)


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
