"""A tiny model, made here, against a transformer written in NumPy."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erf, softmax

import nearbound
from nearbound import DocumentIndex

for _module in ("onnxruntime", "tokenizers", "huggingface_hub", "onnx", "safetensors"):
    pytest.importorskip(_module)

WORDS = ["[UNK]", "[CLS]", "[SEP]", "query", "passage", ":", ".", *(f"w{n}" for n in range(40))]
WIDTH, MOST = 16, 12


def make_model(folder, seed=0, pooling="mean_tokens", family="bert"):
    from safetensors.numpy import save_file

    shapes = {
        "embeddings.word_embeddings": len(WORDS),
        "embeddings.position_embeddings": MOST,
        "embeddings.token_type_embeddings": 2,
    }
    dense = [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ]
    norms = ["embeddings.LayerNorm", "encoder.layer.0.attention.output.LayerNorm", "encoder.layer.0.output.LayerNorm"]
    shapes = {f"{name}.weight": (rows, WIDTH) for name, rows in shapes.items()}
    shapes |= {f"encoder.layer.0.{name}.weight": (WIDTH, WIDTH) for name in dense}
    shapes |= {f"encoder.layer.0.{name}.bias": WIDTH for name in dense}
    shapes |= {f"{name}.{part}": WIDTH for name in norms for part in ("weight", "bias")}
    random = np.random.default_rng(seed)
    weights = {name: random.normal(size=shape).astype(np.float32) / 2 for name, shape in shapes.items()}
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    files = {
        "config.json": {
            "model_type": family,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": MOST,
        },
        "modules.json": [
            {"type": f"st.{kind}", "path": path}
            for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2")]
        ],
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "config_sentence_transformers.json": {"prompts": {"query": "query: ", "document": "passage: "}},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
            "model": {
                "type": "WordPiece",
                "vocab": vocabulary,
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 99,
            },
        },
    }
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors")
    return weights


def embedding(weights, text, pool=lambda tokens: tokens.mean(axis=0), positions=None):
    def dense(values, name):
        return values @ weights[f"encoder.layer.0.{name}.weight"].T + weights[f"encoder.layer.0.{name}.bias"]

    def norm(values, name):
        values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
        return values * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    ids = [1, *map(WORDS.index, text.split()), 2]
    words, places, kinds = (
        weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    values = norm(words[ids].astype(float) + places[positions or slice(len(ids))] + kinds[0], "embeddings")
    heads = zip(
        *(np.hsplit(dense(values, f"attention.self.{part}"), 2) for part in ("query", "key", "value")), strict=True
    )
    mixed = np.hstack([softmax(query @ key.T / 8**0.5, axis=1) @ value for query, key, value in heads])
    values = norm(dense(mixed, "attention.output.dense") + values, "encoder.layer.0.attention.output")
    wide = dense(values, "intermediate.dense")
    vector = pool(norm(dense(wide * (1 + erf(wide / 2**0.5)) / 2, "output.dense") + values, "encoder.layer.0.output"))
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("as_onnx", [False, True])
def test_vectors_are_the_models_with_its_prefixes(tmp_path, as_onnx):
    weights, texts = make_model(tmp_path), ["w1 w2 w3", "w4", "w9 w9 w0"]
    if as_onnx:
        from nearbound.text.models.folder import ModelFolder
        from nearbound.text.models.graph import encoder_graph

        (tmp_path / "model.onnx").write_bytes(encoder_graph(ModelFolder.find(str(tmp_path))))
        (tmp_path / "model.safetensors").unlink()
    documents, expected = (
        DocumentIndex(texts, model=tmp_path),
        np.array([embedding(weights, f"passage : {t}") for t in texts]),
    )
    assert_allclose(documents.vectors, expected, atol=1e-5)
    hits = documents.search("w4 w2")
    assert_allclose(hits.similarities, (expected @ embedding(weights, "query : w4 w2"))[hits.ids], atol=1e-5)


def test_other_pooling_and_prefixes(tmp_path):
    weights = make_model(tmp_path, pooling="cls_token")
    documents = DocumentIndex(["w1 w2"], model=tmp_path, prefixes=("", "w7 "))
    assert_allclose(documents.vectors[0], embedding(weights, "w7 w1 w2", lambda tokens: tokens[0]), atol=1e-5)


def test_roberta_numbers_tokens_from_two_and_passes_over_token_one(tmp_path):
    weights = make_model(tmp_path, family="roberta")  # where this vocabulary has [CLS], RoBERTa's has its padding
    documents = DocumentIndex(["w1 w2 w3"], model=tmp_path, prefixes=("", ""))
    assert_allclose(documents.vectors[0], embedding(weights, "w1 w2 w3", positions=[1, 2, 3, 4, 5]), atol=1e-5)


def test_long_texts_are_split_and_found_by_any_passage(tmp_path):
    make_model(tmp_path)
    long = " ".join(f"w{n % 37}" for n in range(200))
    documents = DocumentIndex(
        ["w1", long, " ", "w2 w3"], list("abcd"), {"n": [0, 1, 2, 3]}, model=tmp_path, prefixes=("", "")
    )
    passages = [long[start:end] for start, end in documents._state.contents.spans[1:-1]]
    assert "".join(passages) == long and all(set(passage.split()) < set(WORDS) for passage in passages)
    hits = documents.search(passages[-1], k=3)
    assert hits.ids[0] == "b" and hits.distances[0] < 1e-6 and sorted(hits.ids) == ["a", "b", "d"]
    assert documents.explain(passages[-1], "b").passage == passages[-1]
    assert documents.search("w1", where=("n", ">", 0), exclude=["d"]).metadata["n"].to_pylist() == [1]
    assert documents.search("w1", only=["d", "c", "zz"]).ids.tolist() == ["d"] and documents.search(" ").ids.size == 0
    assert [sorted(hits.ids) for hits in documents.similar(["a", "c"])] == [["b", "d"], []]

    documents.upsert(["w5", long], ["b", "e"])
    documents.remove("a")
    fresh = DocumentIndex([" ", "w2 w3", "w5", long], list("cdbe"), model=tmp_path, prefixes=("", ""))
    assert documents.search("w5").ids.tolist() == fresh.search("w5").ids.tolist()
    assert_allclose(documents.vectors, fresh.vectors, atol=1e-6)


def test_a_saved_index_never_searches_with_another_model(tmp_path):
    make_model(tmp_path / "model")
    original = DocumentIndex(["w1", "w2 w3"], model=tmp_path / "model")
    original.save(tmp_path / "saved")
    shutil.move(tmp_path / "model", tmp_path / "moved")
    documents = nearbound.load(tmp_path / "saved")
    assert documents.similar(0).ids.tolist() == [1]
    with pytest.raises(OSError, match="does not exist"):
        documents.search("w1")
    make_model(tmp_path / "model", seed=1)
    with pytest.raises(ValueError, match="not the one that this index was built with"):
        documents.search("w1")
    documents.model = tmp_path / "moved"
    assert documents.search("w1").distances.tolist() == original.search("w1").distances.tolist()


def test_an_empty_index_with_a_model(tmp_path):
    make_model(tmp_path)
    for documents in DocumentIndex(model=tmp_path), DocumentIndex([""], model=tmp_path):
        assert documents.search("w1").ids.size == 0 and len(documents.vectors) == len(documents)
        assert not any(hits.ids.size for hits in documents.similar())
