import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from samples import embeddings

from nearbound import KMeans

ROWS = embeddings(200, 20)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_tensor_gives_the_cpus_clusters_as_tensors(cuda, torch, device, metric):
    weights, tensor = np.arange(200) % 3, torch.from_numpy(ROWS).to(device)
    cpu = KMeans(5, metric, max_iter=3).fit(ROWS, sample_weight=weights)
    gpu = KMeans(5, metric, max_iter=3, device="cuda").fit(tensor, sample_weight=torch.from_numpy(weights).to(device))

    pairs = [(gpu.cluster_centers_, cpu.cluster_centers_), (gpu.labels_, cpu.labels_)]
    pairs += [(gpu.predict(tensor[:9]), cpu.labels_[:9]), (gpu.transform(tensor[:9]), cpu.transform(ROWS[:9]))]
    for found, expected in pairs:
        assert found.device == tensor.device
        assert_allclose(found.cpu(), expected, rtol=1e-10)
    assert_allclose(gpu.inertia_, cpu.inertia_)


def test_an_array_gives_arrays(cuda):
    gpu, cpu = (KMeans(3, max_iter=1, device=device).fit(ROWS) for device in ("cuda", None))
    assert isinstance(gpu.labels_, np.ndarray) and isinstance(gpu.transform(ROWS[:2]), np.ndarray)
    assert_array_equal(gpu.labels_, cpu.labels_)


def test_what_needs_the_cpu_is_refused(cuda, torch, device):
    for metric in ("manhattan", "ts-ss"):
        with pytest.raises(ValueError, match="only on the CPU"):
            KMeans(3, metric, device="cuda").fit(ROWS)
    with pytest.raises(TypeError, match="only on the CPU"):
        KMeans(3, device="cuda").fit(scipy.sparse.csr_array(ROWS))
    tensor = torch.from_numpy(ROWS.copy()).to(device)
    tensor[131, 2] = torch.inf
    with pytest.raises(ValueError, match="Row 131 of X"):
        KMeans(3, device="cuda").fit(tensor)


def test_without_a_gpu_it_is_an_error(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        KMeans(3, device="cuda").fit(ROWS)
