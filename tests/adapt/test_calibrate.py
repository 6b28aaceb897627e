import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, covariance, distance, inputs_of, mlp, snapshot


@pytest.mark.parametrize("scaling", ["paper", "max"])
@pytest.mark.parametrize("batch", [1, 4, 10])
def test_statistics_follow_the_equation_however_images_are_batched(device, scaling, batch):
    model, x = mlp().to(device), torch.randn(10, 7, 12, device=device)
    stats = ckpd.calibrate(model, x.split(batch), scaling=scaling)
    for name, rows in inputs_of(model, stats.layers, x).items():
        exact = covariance(rows / rows.amax((1, 2), keepdim=True).abs() if scaling == "max" else rows, 10)
        if name == "2":
            assert distance(stats.cross[name], model[2].weight.detach().double() @ exact) < 1e-5
        else:
            assert distance(stats.covariance[name], exact) < 1e-5


def test_every_form_of_batch_gives_the_same():
    model, x = mlp(), torch.randn(6, 12)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(6)), batch_size=4)
    for batches in ([(x, 0)], [{"input": x}], loader, iter([x[:0], x])):
        torch.testing.assert_close(ckpd.calibrate(model, batches).covariance, ckpd.calibrate(model, [x]).covariance)


def test_layers_that_read_one_input_share_their_statistics():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    stats = ckpd.calibrate(Heads(nn.Linear(8, 8) for _ in range(3)), torch.randn(6, 8).split(2))
    assert stats.nbytes == (8 * 8 + 2 * 8) * 4 + 8 and len(stats.covariance) == 3


def test_padding_is_left_out():
    class Masked(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    x, mask = torch.randn(2, 5, 4), torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    stats = ckpd.calibrate(Masked(4, 4), [{"x": x, "attention_mask": mask}])
    assert distance(stats.covariance[""], covariance(x[mask.bool()], 2)) < 1e-6


def test_buffers_modes_and_random_state_are_untouched():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4).eval())
    loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True)
    before, random = snapshot(model), torch.get_rng_state()
    ckpd.calibrate(model, loader)
    assert_unchanged(model, before)
    assert torch.equal(random, torch.get_rng_state())
    assert [module.training for module in model] == [True, True, True, False]


def test_an_exception_leaves_only_the_users_hooks():
    model = mlp()
    hook = model[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ckpd.calibrate(model, [torch.randn(3, 12)])
    assert [key for m in model.modules() for key in (*m._forward_hooks, *m._forward_pre_hooks)] == [hook.id]
    assert model.training and not torch.overrides._get_current_function_mode_stack()


def test_one_nan_names_the_first_layer():
    model, x = mlp(), torch.randn(5, 12)
    x[3, 2], before = torch.nan, snapshot(model)
    with pytest.raises(ValueError, match="first reach layer '0'"):
        ckpd.calibrate(model, [x])
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("batches", "layers", "error", "message"),
    [
        ([], None, ValueError, "batches: there are no images"),
        (torch.zeros(2, 12), None, TypeError, "put it in a list"),
        (["cat.png"], None, TypeError, "batches: expected tensors"),
        ([torch.zeros(2, 12)], ["*.fc"], ValueError, "matches no layer; the candidates are '0', '2', '4'"),
        ([torch.zeros(2, 12)], "0", TypeError, "layers: expected a list"),
    ],
)
def test_bad_arguments_are_named(batches, layers, error, message):
    with pytest.raises(error, match=message):
        ckpd.calibrate(mlp(), batches, layers)


@pytest.mark.parametrize("kind", ["shared", "parametrized"])
def test_a_layer_that_cannot_be_adapted_is_reported_or_refused(kind):
    model, batches = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))), [torch.randn(9, 6)]
    if kind == "shared":
        model[1].weight = model[0].weight
    else:
        nn.utils.parametrizations.weight_norm(model[1])
    plan = ckpd.decompose(model, ckpd.calibrate(model, batches), 2, None)
    assert "1" in plan.skipped and "1" not in plan.selected and "2" in plan.selected
    with pytest.raises(ValueError, match="layer '1' cannot be adapted"):
        ckpd.calibrate(model, batches, ["1"])


@pytest.mark.parametrize("shared", [True, False])
def test_a_fused_weight_applied_in_parts_counts_each_input_once(shared):
    class Fused(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(6, 18)

        def forward(self, x):
            inputs = x, *[x if shared else 2 * x] * 2
            return [torch.nn.functional.linear(*pair) for pair in zip(inputs, self.qkv.weight.chunk(3), strict=True)]

    x = torch.randn(5, 6)
    found = ckpd.calibrate(Fused(), [x, x]).covariance["qkv"]
    torch.testing.assert_close(found, (1 if shared else 1 + 4) * x.T @ x / 5)
