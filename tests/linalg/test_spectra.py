import pytest
import torch

from ckpd_fast import linalg


@pytest.mark.parametrize("shape", [(60, 60), (40, 90), (90, 40)])
@pytest.mark.parametrize("smallest", [1e-3, 1e-8, 1e-11])
def test_the_smallest_value_survives_squaring(device, shape, smallest):
    side = min(shape)
    values = torch.cat([torch.logspace(0, -2, side - 1), torch.tensor([smallest])]).double()
    u, v = (torch.linalg.qr(torch.randn(n, side, dtype=torch.float64)).Q for n in shape)
    matrices = [(u * values @ v.T).to(device)] * 2
    torch.testing.assert_close(linalg.singular_values(matrices)[1], values, rtol=1e-3, atol=0)
    torch.testing.assert_close(linalg.smallest_triplets(matrices, [2, 5])[1][1].cpu(), values[-5:], rtol=1e-3, atol=0)


def test_batches_share_a_short_side_and_fit_the_budget():
    like = [
        torch.empty(shape, device="cuda" if torch.cuda.is_available() else "cpu") for shape in [(8, 20), (5, 5)] * 3
    ]
    batches = []
    assert linalg.map_batches(lambda batch: batches.append(batch) or batch, like, 7000) == list(range(6))
    assert batches == ([[0, 2], [4], [1, 3, 5]] if like[0].is_cuda else [[0], [2], [4], [1], [3], [5]])
