"""Float64 products, the square form of a tall matrix, and the correction of eigenvectors."""

import pytest
import torch

from ckpd_fast.ops import tuning
from ckpd_fast.ops.bridges.abi import INSTRUCTION_SETS
from ckpd_fast.ops.svd import eigh, gram, lengthened, product, shortened
from ckpd_fast.ops.svd.squaring import lower_grams
from tests.compare import LAYOUTS, restride
from tests.ops.svd.test_every_rank import with_spectrum

EXACT = {"rtol": 0, "atol": 1e-12}


@pytest.mark.parametrize("native", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("route", ["native", "pytorch"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 200, 25), (203, 403, 97)], ids=str)
def test_native_products(native, route, shape):
    rows, inner, columns = shape
    with tuning.forcing({"float64 product": route}):
        for layout, dtype in zip(LAYOUTS * 2, [torch.float32, torch.float64, torch.bfloat16] * 9, strict=False):
            left, right = restride(torch.randn(rows, inner).to(dtype), layout), torch.randn(columns, inner).T
            torch.testing.assert_close(product(left, right), left.double() @ right.double(), **EXACT)
            torch.testing.assert_close(
                product(left.triu(), right, True), left.triu().double() @ right.double(), **EXACT
            )
            torch.testing.assert_close(lower_grams([left])[0].tril(), (left.double() @ left.double().T).tril(), **EXACT)


def test_a_tall_matrix_is_shortened_unless_its_columns_are_nearly_dependent():
    weight = with_spectrum((90, 30), torch.logspace(0, -2, 30).double()).float()
    upper = shortened(weight, torch.float64)
    torch.testing.assert_close(lengthened(weight, upper, upper), weight.double(), **EXACT)
    torch.testing.assert_close(upper.T @ upper, weight.double().T @ weight.double(), **EXACT)
    assert shortened(with_spectrum((90, 30), torch.logspace(0, -6, 30).double()), torch.float64) is None


@pytest.mark.parametrize("native", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("least", [1.0, 1e-4])
def test_native_corrects_what_squaring_turned_without_a_second_solve(native, least, monkeypatch):
    values = torch.cat([torch.tensor([5e5, 1e5]), torch.linspace(2, 1.01, 57), torch.tensor([least])]).double()
    matrix = with_spectrum((60, 75), values)
    exact = torch.linalg.svd(matrix).U[:, -20:]
    squared = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, :20]
    monkeypatch.delattr(eigh.Eigenproblems, "whole")
    ((spectrum, (u, s)),) = gram.values_and_left([matrix], [20], False)
    assert (u - exact @ (exact.T @ u)).norm() < 1e-6 < (squared - exact @ (exact.T @ squared)).norm() / 10
    torch.testing.assert_close(s, values[-20:], rtol=1e-5, atol=0)
    torch.testing.assert_close(spectrum, values, rtol=1e-3, atol=0)
