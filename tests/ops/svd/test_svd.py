import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpd_fast import ops
from tests.compare import LAYOUTS, restride


def check(matrices, rank, tolerance=1e-5):
    for matrix, (u, s, vh) in zip(matrices, ops.batched_svd(matrices, rank), strict=True):
        exact = torch.linalg.svdvals(matrix.double())
        close = {"rtol": 0, "atol": tolerance * float(exact[0]), "check_dtype": False}
        torch.testing.assert_close(s, exact[-rank:], **close)
        torch.testing.assert_close(matrix.to(vh) @ vh.T, u * s, **close)
        for gram in (u.T @ u, vh @ vh.T):
            torch.testing.assert_close(gram, torch.eye(rank).to(gram), rtol=0, atol=1e-5)


@given(
    shapes=st.lists(st.tuples(st.integers(4, 40), st.integers(4, 40)), min_size=1, max_size=4),
    rank=st.integers(1, 4),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    layout=st.sampled_from(LAYOUTS),
)
def test_over_shapes_strides_and_dtypes(device, shapes, rank, dtype, layout):
    torch.manual_seed(0)
    check([restride(torch.randn(shape).to(device, dtype), layout) for shape in shapes], rank)


def test_hard_matrices_do_not_fail_the_batch(device):
    random = torch.randn(12, 12)
    hard = [torch.eye(12), torch.zeros(12, 12), random[0].outer(random[1]), 1e30 * random, 1e-30 * random]
    check([matrix.to(device) for matrix in (random, *hard)], 5)


@pytest.mark.parametrize(
    ("matrices", "rank", "message"),
    [
        ([torch.ones(3, 4)], 0, "rank: expected 1 to 3"),
        ([torch.ones(9, 9), torch.ones(3, 4)], 4, r"matrices\[1\]'s short side"),
        ([torch.ones(3, 4), torch.full((3, 4), torch.nan)], 1, r"matrices\[1\]: has NaN"),
        (torch.ones(3, 4), 1, "expected a list"),
    ],
)
def test_bad_arguments_are_named(matrices, rank, message):
    with pytest.raises(ValueError, match=message):
        ops.batched_svd(matrices, rank)
