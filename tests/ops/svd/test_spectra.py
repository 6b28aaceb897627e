import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ckpd_fast.ops.svd import gram, grouping, map_batches, reference
from tests.ops.svd.test_every_rank import with_spectrum


@pytest.mark.parametrize("shape", [(60, 60), (40, 90), (90, 40)])
@pytest.mark.parametrize("smallest", [1e-3, 1e-8, 1e-11])
def test_the_smallest_value_survives_squaring(device, shape, smallest):
    side = min(shape)
    values = torch.cat([torch.logspace(0, -2, side - 1), torch.tensor([smallest])]).double()
    u, v = (torch.linalg.qr(torch.randn(n, side, dtype=torch.float64)).Q for n in shape)
    matrices = [(u * values @ v.T).to(device)] * 2
    torch.testing.assert_close(gram.singular_values(matrices)[1], values, rtol=1e-3, atol=0)
    torch.testing.assert_close(gram.smallest_triplets(matrices, [2, 5])[1][1].cpu(), values[-5:], rtol=1e-3, atol=0)


def test_a_flat_tail_near_the_floor_needs_no_full_svd(device, monkeypatch):
    """As in the first block of a pretrained ViT."""
    values = torch.cat([torch.logspace(0, -5, 60), torch.logspace(-5.4, -6.1, 140)]).double()
    matrix = with_spectrum((600, 200), values)
    exact = reference.direct_triplet(matrix, 150)[0]
    sizes, svdvals = [], torch.linalg.svdvals
    monkeypatch.setattr(torch.linalg, "svdvals", lambda m: sizes.append(len(m)) or svdvals(m))
    monkeypatch.delattr(gram, "direct_triplet")
    ((spectrum, (u, _)),) = gram.values_and_left([matrix.to(device)], [150], False)
    for found in (spectrum, *gram.singular_values([matrix.to(device)])):
        torch.testing.assert_close(found, values, rtol=1e-3, atol=0)
    torch.testing.assert_close((u @ u.T).cpu(), exact @ exact.T, rtol=0, atol=1e-5)
    assert 0 < max(sizes) <= 100


def test_large_matrices_run_side_by_side_and_leave_the_thread_count_alone():
    before, met = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def solve(batch):
        met.wait()
        return [(*batch, torch.get_num_threads(), torch.is_grad_enabled())]

    torch.set_num_threads(2)
    try:
        assert map_batches(solve, [torch.empty(128, 128)] * 4, 1 << 30) == [(i, 1, False) for i in range(4)]
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
        assert map_batches(lambda _: [torch.get_num_threads()], [torch.empty(128, 128)] * 2, 1 << 20) == [2, 2]
    finally:
        torch.set_num_threads(before)


def test_batches_share_a_short_side_and_fit_the_budget(monkeypatch):
    def batches():
        found, like = [], [torch.empty(shape) for shape in [(8, 20), (5, 5)] * 3]
        assert map_batches(lambda batch: found.append(batch) or batch, like, 7000) == list(range(6))
        return found

    assert batches() == [[0], [2], [4], [1], [3], [5]]
    monkeypatch.setattr(grouping, "_UNBATCHED", ())
    assert batches() == [[0, 2], [4], [1, 3, 5]]
