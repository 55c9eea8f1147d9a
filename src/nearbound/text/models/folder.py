"""Finds a model's files, and reads the settings that sentence-transformers keeps in them."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

NUMBERED_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")  # families, by their tokens' positions
_GRAPHS = ("onnx/model.onnx", "model.onnx")
_SETTINGS = ["*config*.json", "modules.json", "tokenizer.json", "*_Dense/model.safetensors"]
# Families whose authors ask for prefixes, but do not record them in the model's files.
_USUAL_PREFIXES = {
    r"(^|[-/])e5-(small|base|large)(?!.*instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en|mxbai-embed-large": ("Represent this sentence for searching relevant passages: ", ""),
    r"nomic-embed-text": ("search_query: ", "search_document: "),
}


def is_local(name: str) -> bool:
    return Path(name).is_dir() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)


def _download(name: str, revision: str | None) -> Path:
    """Only the files that are needed. The hub's client uses its cache when the hub is out of reach."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if revision:  # which never changes, so a cached copy needs no request
        for file in (*_GRAPHS, "model.safetensors"):
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached).parents[file.count("/")]
    for weights in ([f"{_GRAPHS[0]}*data", _GRAPHS[0]], [f"{_GRAPHS[1]}*data", _GRAPHS[1]], ["model.safetensors"]):
        try:
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*_SETTINGS, *weights]))
        except Exception as error:  # its errors have no common base, and change with its HTTP library
            reason = str(error).strip().partition("\n")[0]
            raise OSError(f"The model {name!r} is no folder, and Hugging Face did not provide it: {reason}") from error
        if (folder / weights[-1]).exists():
            break
    return folder


@dataclass(frozen=True)
class ModelFolder:
    name: str
    path: Path
    revision: str | None = None  # the hub's commit

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelFolder":
        if not is_local(name):
            return cls(name, path := _download(name, revision), path.name)
        if not Path(name).is_dir():
            raise OSError(f"The model's folder {name} does not exist.")
        return cls(os.path.abspath(name), Path(name))

    def read(self, file: str, otherwise: Any = None) -> Any:
        if not (self.path / file).exists():
            if otherwise is None:
                raise ValueError(f"The model {self.name} has no {file}.")
            return otherwise
        try:
            return json.loads((self.path / file).read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.path / file} is not valid JSON: {error}.") from None

    @property
    def weights(self) -> Path:
        """An ONNX graph if there is one, or else the plain weights."""
        for file in (*_GRAPHS, "model.safetensors"):
            if (self.path / file).exists():
                return self.path / file
        raise ValueError(f"The model {self.name} has none of {', '.join(_GRAPHS)} and model.safetensors.")

    @property
    def modules(self) -> list[tuple[str, str]]:
        """The kind and subfolder of each step after the transformer. A bare transformer gets mean pooling."""
        listed = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in self.read("modules.json", [])]
        if listed and listed[0][0] != "Transformer":
            raise ValueError(f"The model {self.name} begins with a {listed[0][0]} module, which is not supported.")
        return listed[1:] or [("Pooling", "1_Pooling")]

    @property
    def most_tokens(self) -> int:
        if limit := self.read("sentence_bert_config.json", {}).get("max_seq_length"):
            return limit
        config = self.read("config.json", {})
        spare = 2 * (config.get("model_type") in NUMBERED_FROM_TWO)
        places = config.get("max_position_embeddings", 512 + spare) - spare
        return int(min(self.read("tokenizer_config.json", {}).get("model_max_length", places), places))

    @property
    def prefixes(self) -> tuple[str, str]:
        """For queries and for passages."""
        settings = self.read("config_sentence_transformers.json", {})
        prompts = settings.get("prompts") or {}
        if any(prompts.values()):
            default = prompts.get(settings.get("default_prompt_name")) or ""
            passage = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default)
            return prompts.get("query") or default, passage
        names = f"{Path(self.name).name} /{self.read('config.json', {}).get('_name_or_path', '')}".lower()
        return next((pair for pattern, pair in _USUAL_PREFIXES.items() if re.search(pattern, names)), ("", ""))

    def fingerprint(self) -> str:
        """Changes with anything that the vectors depend on, and not with the folder's place."""
        steps = [file for _, folder in self.modules if folder for file in sorted((self.path / folder).glob("*"))]
        weights = sorted(self.weights.parent.glob(f"{self.weights.name}*"))
        digest = xxh3_64(str(self.most_tokens).encode() + " ".join(kind for kind, _ in self.modules).encode())
        for path in filter(Path.is_file, [*weights, self.path / "tokenizer.json", *steps]):
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
        return digest.hexdigest()
