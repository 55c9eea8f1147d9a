import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearbound

ROWS = np.random.default_rng(0).normal(size=(300, 20)).astype(np.float32)
YEARS = {"year": 2000 + np.arange(300) % 7}


def assert_same(found, expected):
    found, expected = found.to_table(), expected.to_table()
    assert found.drop_columns("distance") == expected.drop_columns("distance")
    assert_allclose(found["distance"], expected["distance"], rtol=1e-15)


@pytest.mark.parametrize("ids", [None, np.arange(300) * 5 + 1, [f"row {n}" for n in range(300)]])
def test_an_index_on_the_gpu_answers_as_one_on_the_cpu(cuda, torch, device, ids):
    tensor = torch.from_numpy(ROWS.copy()).to(device)
    gpu, cpu = (
        nearbound.Index(tensor, "euclidean", ids, YEARS, device="cuda"),
        nearbound.Index(ROWS, "euclidean", ids, YEARS),
    )
    queries, some = tensor[:4] + 0.5, cpu.ids[:40]
    tensor.zero_()  # the index has its own copy

    for options in ({}, {"where": {"year": 2003}, "exclude": some}, {"only": some[:3]}):
        found, expected = gpu.search(queries, 5, **options), cpu.search(ROWS[:4] + 0.5, 5, **options)
        assert found.distances.device == queries.device
        assert_same(found, expected)
    assert_array_equal(gpu.search(ROWS[9], 3).ids, cpu.search(ROWS[9], 3).ids)
    assert_same(gpu.similar(some[:3], 4), cpu.similar(some[:3], 4))
    assert_array_equal(gpu.get(some).vectors.cpu(), ROWS[:40])
    assert len(gpu) == 300 and some[1] in gpu and "300 x 20, euclidean, exact, scan on" in repr(gpu)


def test_what_it_cannot_do_is_refused(cuda):
    index = nearbound.Index(ROWS, device="cuda")
    for call in (lambda: index.add(ROWS), lambda: index.within(ROWS, 1), index.duplicates, lambda: pickle.dumps(index)):
        with pytest.raises(TypeError, match="leave device out"):
            call()
    with pytest.raises(ValueError, match="only on the CPU"):
        nearbound.Index(ROWS, "manhattan", device="cuda")
