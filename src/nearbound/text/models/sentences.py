"""Embeds texts as sentence-transformers does, but splits a long text into passages where that would cut it."""

import json
import math
import re
from collections.abc import Callable
from importlib.util import find_spec
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from nearbound.runtime.progress import report
from nearbound.runtime.threads import run_jobs
from nearbound.text.models.folder import ModelFolder
from nearbound.text.models.graph import encoder_graph

_TOKENS_IN_A_BATCH, _TEXTS_AT_ONCE = 512, 4096
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"[.!?]\s+|[。！？]", r"\s+|[、，]")]  # the best first
Step = Callable[[np.ndarray], np.ndarray]

# From (texts, tokens, width) to (texts, width), by each mode's name and its older flag.
_POOLINGS: dict[tuple[str, str], Step] = {
    ("cls", "cls_token"): lambda tokens: tokens[:, 0],
    ("max", "max_tokens"): lambda tokens: tokens.max(axis=1),
    ("mean", "mean_tokens"): lambda tokens: tokens.mean(axis=1),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda tokens: tokens.sum(axis=1) / math.sqrt(tokens.shape[1]),
    ("weightedmean", "weightedmean_tokens"): lambda tokens: np.average(tokens, 1, np.arange(tokens.shape[1]) + 1),
    ("lasttoken", "lasttoken"): lambda tokens: tokens[:, -1],
}


class Embedded(NamedTuple):
    vectors: np.ndarray  # (passages, dim) float32, text by text
    sizes: np.ndarray  # (texts,) each text's number of passages; a blank text has none
    spans: np.ndarray  # (passages, 2) each passage's first character in its text, and the one past its last


def pooled(vectors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """One vector for each text: its passages' mean direction, at their mean length. A blank text's is zero."""
    out, firsts = np.zeros((len(sizes), vectors.shape[1]), np.float32), np.cumsum(sizes) - sizes
    out[sizes > 0] = vectors[firsts[sizes > 0]]
    for text in np.flatnonzero(sizes > 1).tolist():
        own = vectors[firsts[text] : firsts[text] + sizes[text]]
        total = own.sum(axis=0)
        out[text] = total * (np.linalg.norm(own, axis=1).mean() / (np.linalg.norm(total) or 1))
    return out


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def _dense(folder: ModelFolder, path: str) -> Step:
    from safetensors.numpy import load_file

    activation = folder.read(f"{path}/config.json").get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity") or not (file := folder.path / path / "model.safetensors").exists():
        raise ValueError(f"The model {folder.name} needs model.safetensors in {path}, and tanh or no activation there.")
    weights, activate = load_file(file), np.tanh if activation == "Tanh" else np.positive
    return lambda vectors: activate(
        np.einsum("td,wd->tw", vectors, weights["linear.weight"]) + weights.get("linear.bias", 0)
    )


def _cuts(text: str, start: int, end: int, pieces: int) -> list[int]:
    """Into nearly equal pieces, between paragraphs, sentences or words where one ends near enough."""
    size, cuts = (end - start) / pieces, [start]
    for piece in range(1, pieces):
        ideal, reach = start + round(piece * size), int(size / 8)
        near = ([found.end() for found in kind.finditer(text, ideal - reach, ideal + reach)] for kind in _BREAKS)
        cuts.append(min(next(filter(None, near), [ideal]), key=lambda cut: abs(cut - ideal)))
    return sorted({*cuts, end})


def _require(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise ValueError(f'A model needs {", ".join(missing)}. In a clone, run: pip install ".[embed]"')


class SentenceModel:
    """A model by its name on Hugging Face, or its folder. It is safe to use from many threads."""

    def __init__(self, name: str, revision: str | None = None, prefixes: Any = None) -> None:
        _require("onnxruntime", "tokenizers", "huggingface_hub", "onnx", "safetensors")
        import onnxruntime
        from tokenizers import Tokenizer

        self.folder = folder = ModelFolder.find(name, revision)
        self.prefixes: tuple[str, str] = folder.prefixes if prefixes is None else tuple(prefixes)
        self._lower = folder.read("sentence_bert_config.json", {}).get("do_lower_case", False)
        self._most_tokens = folder.most_tokens
        self._read_steps()
        settings = json.dumps(folder.read("tokenizer.json") | {"truncation": None, "padding": None})
        graph = str(folder.weights) if folder.weights.suffix == ".onnx" else encoder_graph(folder)
        options = onnxruntime.SessionOptions()
        # Batches run side by side on our threads, which obey `threads`, Ctrl-C and forks.
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        try:
            tokenizer: Any = Tokenizer.from_str(settings)
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from release 1 on
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # both raise kinds that derive from nothing narrower
            raise ValueError(f"The model {folder.name} cannot be loaded: {error}") from error
        outputs = [output.name for output in self._session.get_outputs()]
        self._output = next((name for name in outputs if name in ("last_hidden_state", "token_embeddings")), outputs[0])
        if 2 * max(len(ids) for ids in self._encode(list(self.prefixes))) > self._most_tokens:
            raise ValueError(f"A prefix takes over half of the {self._most_tokens} tokens that the model reads.")
        self.dim = self._run(self._encode(["a"]), 0).shape[1]

    def _read_steps(self) -> None:
        folder, ((kind, path), *rest) = self.folder, self.folder.modules
        if odd := {kind} - {"Pooling"} or {kind for kind, _ in rest} - {"Dense", "Normalize"}:
            raise ValueError(f"The model {folder.name} has a {odd.pop()} module where none is supported.")
        config = folder.read(f"{path}/config.json", {})
        flagged = [mode for mode, flag in _POOLINGS if config.get(f"pooling_mode_{flag}")]
        modes, known = (
            config.get("pooling_mode") or flagged or "mean",
            {key[0]: step for key, step in _POOLINGS.items()},
        )
        self._poolings = [known[mode] for mode in ([modes] if isinstance(modes, str) else modes)]
        self._pools_prefix = config.get("include_prompt", True)
        self._steps = [_unit if kind == "Normalize" else _dense(folder, path) for kind, path in rest]

    def _encode(self, texts: list[str]) -> list[Any]:
        return [
            found.ids for found in self._tokenizer.encode_batch([t.lower() for t in texts] if self._lower else texts)
        ]

    def _run(self, sequences: list[Any], skipped: int) -> np.ndarray:
        """They have one length. Without padding, a text's vector does not depend on the others'."""
        ids = np.array(sequences, np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.indices(ids.shape)[1]}
        inputs = {entry.name: known.get(entry.name, np.zeros_like(ids)) for entry in self._session.get_inputs()}
        tokens = self._session.run([self._output], inputs)[0][:, skipped:].astype(np.float32, copy=False)
        vectors = np.concatenate([pool(tokens) for pool in self._poolings], axis=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors

    def _passages(self, texts: list[str], prefix: str) -> list[tuple]:
        """Each passage's text number, start, end and tokens, in order."""
        done, pending = [], [(number, 0, len(text)) for number, text in enumerate(texts)]
        while pending := [(number, start, end) for number, start, end in pending if texts[number][start:end].strip()]:
            sequences, long = self._encode([prefix + texts[n][start:end].strip() for n, start, end in pending]), []
            for (number, start, end), ids in zip(pending, sequences, strict=True):
                if len(ids) <= self._most_tokens or end - start == 1:
                    done.append((number, start, end, np.array(ids[: self._most_tokens], np.int32)))
                else:
                    cuts = _cuts(texts[number], start, end, math.ceil(1.2 * len(ids) / self._most_tokens))
                    long += [(number, *span) for span in pairwise(cuts)]
            pending = long
        return sorted(done, key=lambda passage: passage[:2])

    def embed(self, texts: list[str], threads: int, as_queries: bool = False) -> Embedded:
        prefix = self.prefixes[not as_queries]
        passages = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            report("Splitting", start, len(texts))
            passages += [
                (start + n, *rest) for n, *rest in self._passages(texts[start : start + _TEXTS_AT_ONCE], prefix)
            ]
        skipped = 0 if self._pools_prefix or not prefix else len(self._encode([prefix])[0]) - 1
        batches, lengths = [], [len(passage[3]) for passage in passages]
        for length, group in groupby(sorted(range(len(passages)), key=lengths.__getitem__), lengths.__getitem__):
            rows, step = list(group), max(1, _TOKENS_IN_A_BATCH // max(length, 1))
            batches += [rows[start : start + step] for start in range(0, len(rows) if length > skipped else 0, step)]
        vectors = np.zeros((len(passages), self.dim), np.float32)

        def run(batch: int) -> None:
            vectors[batches[batch]] = self._run([passages[row][3] for row in batches[batch]], skipped)

        run_jobs(run, len(batches), threads, "Embedding")
        places = np.array([passage[:3] for passage in passages], np.int64).reshape(-1, 3)
        return Embedded(vectors, np.bincount(places[:, 0], minlength=len(texts)), places[:, 1:].copy())
