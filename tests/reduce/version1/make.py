"""Wrote the files beside it, one for each kind of map. They stand for users' files: never write them again."""

import json
from pathlib import Path

import numpy as np
from scipy import sparse

import nearbound
from nearbound import reduce

folder, rows = Path(__file__).parent, np.random.default_rng(0).poisson(1.5, (12, 6)).astype(np.float32)
labels, thin = ["a", "급식"] * 6, sparse.csr_array(rows)
index = nearbound.Index(rows, "euclidean", reduce=reduce.PCA(3))
index.save(folder / "index.nearbound")
answers = {"rows": rows[:2].tolist(), "index": index.search(rows[:2], 3).ids.tolist()}
for name, reducer, data in (
    ("classes", reduce.Classes(), rows),
    ("nmf", reduce.NMF(2), thin),
    ("lda", reduce.LDA(2), rows),
    ("projection", reduce.SparseRandomProjection(6, density=0.09), thin),
    ("columns", reduce.SelectByTarget(2), rows),
    ("clusters", reduce.Clusters(2), rows),
    ("bits", reduce.HyperplaneBits(16), rows),
    ("bloom", reduce.BloomFilter(16), rows),
    ("hashing", reduce.HashingTrick(4), thin),
    ("tokens", reduce.MinHash(4), [["a"]]),  # before `even`
    ("minhash", reduce.MinHash(4), rows),
):
    reducer.fit(data, labels).save(folder / f"{name}.nearbound")
    found = reducer.transform([["a", "급식"]] if name == "tokens" else rows[:2])
    answers[name] = (found.toarray() if sparse.issparse(found) else found).tolist()
(folder / "answers.json").write_text(json.dumps(answers) + "\n", "utf-8")
