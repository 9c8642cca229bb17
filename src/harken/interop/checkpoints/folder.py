"""Read a Hugging Face folder, and name whatever it lacks."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harken.core.errors import Unsupported
from harken.interop.checkpoints.files import (
    Settings,
    existing,
    parse_tokenizer,
    read_json,
    read_weights,
)
from harken.speech.tokenizer import BYTE_LEVEL, from_parts


class Checkpoint:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.config = self.settings("config.json")

    def settings(self, file: str) -> Settings:
        return read_json(self.folder / file, self.name)

    def preprocessor(self) -> Settings:
        """Newer folders keep it within the processor's file."""
        newer = (self.folder / "processor_config.json").is_file()
        inner = self.settings("processor_config.json").get("feature_extractor") if newer else None
        return inner or self.settings("preprocessor_config.json")

    def tokenizer(self) -> Any:
        older = all((self.folder / file).is_file() for file in ("vocab.json", "merges.txt"))
        if older and not (self.folder / "tokenizer.json").is_file():
            return self._byte_level_tokenizer()
        path = existing(self.folder / "tokenizer.json", self.name)
        return parse_tokenizer(path.read_bytes(), path.name, self.name)

    def _byte_level_tokenizer(self) -> Any:
        vocabulary = dict(self.settings("vocab.json"))
        if (self.folder / "added_tokens.json").is_file():
            vocabulary |= self.settings("added_tokens.json")
        elif (self.folder / "tokenizer_config.json").is_file():
            added = self.settings("tokenizer_config.json").get("added_tokens_decoder", {})
            vocabulary |= {entry["content"]: int(token) for token, entry in added.items()}
        lines = (self.folder / "merges.txt").read_text("utf-8").splitlines()
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        return from_parts(
            model={"type": "BPE", "vocab": vocabulary, "merges": merges},
            pre_tokenizer=BYTE_LEVEL,
            decoder=BYTE_LEVEL,
            special=[piece for piece in vocabulary if re.fullmatch(r"<\|.*\|>", piece)],
        )

    def weight(self, name: str) -> Tensor:
        if name not in self._weights:
            raise ValueError(f"{self.name} lacks the weight {name}")
        return self._weights[name]

    def fill[M: nn.Module](
        self,
        model: M,
        names: Mapping[str, str],
        folds: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        unused: str = "$^",
    ) -> M:
        """Give a model without data its weights.

        Args:
            model: Built on the meta device.
            names: Patterns in our names, and what replaces each in turn to give the stored name.
            folds: What to do to some stored tensors, by our names.
            unused: A pattern of the stored names that the model does without.
        """
        state, left = {}, {name for name in self._weights if not re.search(unused, name)}
        for ours, empty in model.state_dict().items():
            theirs = ours
            for pattern, replacement in names.items():
                theirs = re.sub(pattern, replacement, theirs)
            left.discard(theirs)
            tensor = self.weight(theirs)
            # Pointwise convolutions are projections here.
            if tensor.squeeze().shape != empty.squeeze().shape:
                raise ValueError(
                    f"{theirs} of {self.name} is {list(tensor.shape)}, but its configuration "
                    f"needs {list(empty.shape)}"
                )
            fold = (folds or {}).get(ours)
            state[ours] = (tensor if fold is None else fold(tensor)).reshape(empty.shape)
        if left:
            raise Unsupported(f"harken has no place for {min(left)} of {self.name}")
        model.load_state_dict(state, assign=True)
        return model

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        files = {"model.safetensors"}
        # Saving one file leaves the index of earlier shards behind.
        whole = (self.folder / "model.safetensors").is_file()
        if not whole and (self.folder / "model.safetensors.index.json").is_file():
            shards = self.settings("model.safetensors.index.json")["weight_map"].values()
            files = {Path(shard).name for shard in shards}
        parts = (read_weights(self.folder / file, self.name) for file in sorted(files))
        return {name: tensor for part in parts for name, tensor in part.items()}
