"""Makes an ONNX graph of a BERT-like encoder from its plain weights, for models that come without one.

The graph takes sequences of one length, so it needs no attention mask.
"""

import re
from typing import Any

import numpy as np

from nearbound.text.models.folder import NUMBERED_FROM_TWO, ModelFolder

_FAMILIES = ("bert", "distilbert", "electra", *NUMBERED_FROM_TWO)
_LARGEST = 2**31 - 2**24  # bytes of a graph that holds its weights
# Other families' names for the same weights, and BERT's.
_RENAMED = {
    r"^(bert|distilbert|electra|roberta|mpnet)\.": "",
    r"^transformer\.": "encoder.",
    r"attention\.(attn\.q|q_lin)\.": "attention.self.query.",
    r"attention\.(attn\.k|k_lin)\.": "attention.self.key.",
    r"attention\.(attn\.v|v_lin)\.": "attention.self.value.",
    r"attention\.(attn\.o|out_lin)\.": "attention.output.dense.",
    r"(attention\.LayerNorm|sa_layer_norm)\.": "attention.output.LayerNorm.",
    r"ffn\.lin1\.": "intermediate.dense.",
    r"ffn\.lin2\.": "output.dense.",
    r"output_layer_norm\.": "output.LayerNorm.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


def _bert_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Encoder:
    """Its methods add nodes, and return the names of their outputs."""

    def __init__(self, config: dict, weights: dict[str, np.ndarray]) -> None:
        from onnx import TensorProto, helper

        self._config, self._weights = config, weights
        tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])
        self.model = helper.make_model(
            helper.make_graph([], "encoder", [tokens], []), opset_imports=[helper.make_opsetid("", 20)], ir_version=9
        )
        self._graph = self.model.graph
        self._graph.output.append(helper.make_tensor_value_info(self._encoded(), TensorProto.FLOAT, None))

    def _node(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        names = []
        for given in inputs:
            names.append(given if isinstance(given, str) else f"constant{len(self._graph.initializer)}")
            if not isinstance(given, str):
                self._graph.initializer.append(numpy_helper.from_array(np.asarray(given), names[-1]))
        self._graph.node.append(helper.make_node(operation, names, [f"value{len(self._graph.node)}"], **attributes))
        return self._graph.node[-1].output[0]

    def _weight(self, name: str) -> np.ndarray:
        return self._weights.pop(name).astype(np.float32, copy=False)

    def _dense(self, values: str, name: str) -> str:
        return self._node(
            "Add", self._node("MatMul", values, self._weight(f"{name}.weight").T), self._weight(f"{name}.bias")
        )

    def _normalized(self, first: str, second: str, name: str) -> str:
        scale, shift = self._weight(f"{name}.LayerNorm.weight"), self._weight(f"{name}.LayerNorm.bias")
        epsilon = self._config.get("layer_norm_eps", 1e-12)
        return self._node("LayerNormalization", self._node("Add", first, second), scale, shift, epsilon=epsilon)

    def _attention(self, values: str, name: str, bias: str | None) -> str:
        heads = self._config.get("num_attention_heads") or self._config["n_heads"]
        width = len(self._weights[f"{name}.query.weight"]) // heads
        query, key, value = (
            self._node(
                "Transpose",
                self._node("Reshape", self._dense(values, f"{name}.{part}"), [0, 0, heads, width]),
                perm=order,
            )
            for part, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
        )
        scores = self._node("Mul", self._node("MatMul", query, key), np.float32(width**-0.5))
        shares = self._node("Softmax", self._node("Add", scores, bias) if bias else scores, axis=-1)
        mixed = self._node("Transpose", self._node("MatMul", shares, value), perm=[0, 2, 1, 3])
        return self._node("Reshape", mixed, [0, 0, heads * width])

    def _offset_bias(self, length: str, places: int) -> str:
        """MPNet adds to each score a value for the two tokens' offset: exact up to 8, and logarithmic up to 128."""
        offsets = np.arange(places) - np.arange(places)[:, None]
        far = 8 + (2 * np.log2(np.maximum(abs(offsets), 8) / 8)).astype(np.int64)
        buckets = 16 * (offsets > 0) + np.where(abs(offsets) < 8, abs(offsets), far.clip(max=15))
        corner = self._node("Slice", buckets, [0, 0], self._node("Concat", length, length, axis=0))
        return self._node("Gather", self._weight("encoder.relative_attention_bias.weight").T, corner, axis=1)

    def _at_places(self, positions: np.ndarray, length: str) -> str:
        if self._config["model_type"] not in NUMBERED_FROM_TWO:
            return self._node("Slice", positions, [0], length)
        # A text can spell out the padding token, number 1, which has place 1 and is not counted.
        counted = self._node("Where", self._node("Equal", "input_ids", 1), 0, 1)
        places = self._node("Mul", self._node("CumSum", counted, 1), counted)
        return self._node("Gather", positions, self._node("Add", places, 1))

    def _encoded(self) -> str:
        config, length = self._config, self._node("Shape", "input_ids", start=1)
        positions = self._weight("embeddings.position_embeddings.weight")
        if "embeddings.token_type_embeddings.weight" in self._weights:
            positions = positions + self._weight("embeddings.token_type_embeddings.weight")[0]
        words = self._node("Gather", self._weight("embeddings.word_embeddings.weight"), "input_ids")
        values = self._normalized(words, self._at_places(positions, length), "embeddings")
        if "embeddings_project.weight" in self._weights:
            values = self._dense(values, "embeddings_project")
        bias = self._offset_bias(length, len(positions)) if config["model_type"] == "mpnet" else None
        for number in range(config.get("num_hidden_layers") or config["n_layers"]):
            layer = f"encoder.layer.{number}"
            mixed = self._dense(
                self._attention(values, f"{layer}.attention.self", bias), f"{layer}.attention.output.dense"
            )
            values = self._normalized(mixed, values, f"{layer}.attention.output")
            wide = self._node("Gelu", self._dense(values, f"{layer}.intermediate.dense"))
            values = self._normalized(self._dense(wide, f"{layer}.output.dense"), values, f"{layer}.output")
        return values


def encoder_graph(folder: ModelFolder) -> bytes:
    from safetensors.numpy import load_file

    config = folder.read("config.json")
    refusal = f"The model {folder.name} has no ONNX graph, and {{}}. Export it, as with 'optimum-cli export onnx'."
    if config.get("model_type") not in _FAMILIES:
        raise ValueError(refusal.format(f"its type, {config.get('model_type')}, is none of {', '.join(_FAMILIES)}"))
    usual = {"hidden_act": "gelu", "activation": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    if odd := [key for key, value in usual.items() if config.get(key) not in (value, None)]:
        raise ValueError(refusal.format(f"its {odd[0]} is {config[odd[0]]}"))
    weights = {_bert_name(name): array for name, array in load_file(folder.weights).items()}
    if 4 * sum(array.size for array in weights.values()) > _LARGEST:
        raise ValueError(refusal.format("its weights take over 2 GB"))
    try:
        return _Encoder(config, weights).model.SerializeToString()
    except KeyError as error:
        raise ValueError(refusal.format(f"it lacks {error}")) from None
