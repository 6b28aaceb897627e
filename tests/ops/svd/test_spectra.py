import pytest
import torch

from ckpd_fast.ops.svd import gram, grouping, map_batches


@pytest.mark.parametrize("shape", [(60, 60), (40, 90), (90, 40)])
@pytest.mark.parametrize("smallest", [1e-3, 1e-8, 1e-11])
def test_the_smallest_value_survives_squaring(device, shape, smallest):
    side = min(shape)
    values = torch.cat([torch.logspace(0, -2, side - 1), torch.tensor([smallest])]).double()
    u, v = (torch.linalg.qr(torch.randn(n, side, dtype=torch.float64)).Q for n in shape)
    matrices = [(u * values @ v.T).to(device)] * 2
    torch.testing.assert_close(gram.singular_values(matrices)[1], values, rtol=1e-3, atol=0)
    torch.testing.assert_close(gram.smallest_triplets(matrices, [2, 5])[1][1].cpu(), values[-5:], rtol=1e-3, atol=0)


def test_batches_share_a_short_side_and_fit_the_budget(monkeypatch):
    def batches():
        found, like = [], [torch.empty(shape) for shape in [(8, 20), (5, 5)] * 3]
        assert map_batches(lambda batch: found.append(batch) or batch, like, 7000) == list(range(6))
        return found

    assert batches() == [[0], [2], [4], [1], [3], [5]]
    monkeypatch.setattr(grouping, "_UNBATCHED", ())
    assert batches() == [[0, 2], [4], [1, 3, 5]]
