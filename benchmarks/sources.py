"""Builders of the vector sets, from Debian packages and Hugging Face models. Each returns (base, queries)."""

import gzip
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CACHE = Path.home() / ".cache" / "vector-sets"
QUERIES = 2000

Split = tuple[np.ndarray, np.ndarray]


def debian(package: str) -> Path:
    """The share folder of a Debian package, unpacked into the cache so that no root is needed."""
    folder = CACHE / "debian" / package
    if not (folder / "usr").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        archive = next(folder.glob("*.deb"))
        subprocess.run(["dpkg", "-x", archive, folder], check=True)
        archive.unlink()
    return folder / "usr" / "share"


def split(rows: np.ndarray) -> Split:
    rows = np.unique(rows, axis=0)
    rows = rows[np.random.default_rng(0).permutation(len(rows))].astype(np.float32)
    return rows[QUERIES:], rows[:QUERIES]


def photographs(longest_side: int, flags: int) -> Iterator[np.ndarray]:
    import cv2

    for package in ("mate-backgrounds", "lomiri-wallpapers-16.04", "lomiri-wallpapers-20.04", "ukui-wallpapers"):
        for path in sorted((debian(package) / "backgrounds").rglob("*.jpg")):
            if "Elephants_" not in path.name:  # one picture at several sizes
                image = cv2.imread(str(path), flags)
                scale = min(1.0, longest_side / max(image.shape))
                yield cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def fashion() -> Split:
    def images(part: str) -> np.ndarray:
        path = debian("dataset-fashion-mnist") / f"datasets/fashion-mnist/{part}-images-idx3-ubyte.gz"
        pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
        return pixels.reshape(-1, 784).astype(np.float32)

    return images("train"), images("t10k")[:QUERIES]


def wordnet() -> Split:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    glosses = {
        line.split("|", 1)[1].split(";")[0].strip()
        for part in ("noun", "verb", "adj", "adv")
        for line in (debian("wordnet-base") / f"wordnet/data.{part}").read_text().splitlines()
        if "|" in line
    }
    repo = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.padding = None
    model = onnxruntime.InferenceSession(hf_hub_download(repo, "onnx/model_quantized.onnx"))
    by_length: dict[int, list[list[int]]] = {}  # batches of equal length need no padding
    for encoding in tokenizer.compile().encode_batch(sorted(glosses)):
        by_length.setdefault(len(encoding.ids), []).append(encoding.ids)
    batches = []
    for group in by_length.values():
        for start in range(0, len(group), 128):
            ids = np.array(group[start : start + 128])
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
            batches.append(model.run(None, feed)[0].mean(axis=1))
    rows = np.concatenate(batches)
    return split(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def sift() -> Split:
    import cv2

    extractor = cv2.SIFT_create(nfeatures=40_000, contrastThreshold=0.01)
    found = (extractor.detectAndCompute(image, None)[1] for image in photographs(3000, cv2.IMREAD_GRAYSCALE))
    return split(np.concatenate([rows.astype(np.uint8) for rows in found if rows is not None]))


def xlmr() -> Split:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("FacebookAI/xlm-roberta-base", "model.safetensors"), "np") as weights:
        return split(weights.get_tensor("roberta.embeddings.word_embeddings.weight"))


def patches() -> Split:
    """Colour patches of 10 x 10 pixels, less their mean, so signed and of uneven lengths."""
    import cv2

    tiles = (
        np.lib.stride_tricks.sliding_window_view(image, (10, 10, 3))[::10, ::10].reshape(-1, 300)
        for image in photographs(800, cv2.IMREAD_COLOR)
    )
    rows = np.concatenate(list(tiles)).astype(np.float32)
    return split(rows - rows.mean(axis=1, keepdims=True))


def noise() -> Split:
    rows = np.random.default_rng(0).standard_normal((50_500, 256), np.float32)
    return rows[500:], rows[:500]


def equal() -> Split:
    base, queries = noise()
    return np.tile(base[0], (len(base), 1)), queries
