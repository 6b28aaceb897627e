import copy

import pytest
import torch
import torch.nn.functional as F

from ckpd_fast.config.schema import Config, EtfSettings, PrototypeSettings, RivalSettings
from ckpd_fast.models import losses
from ckpd_fast.models.heads import HEADS, ClassStatistics, EtfHead, PrototypeHead
from ckpd_fast.models.heads.etf import simplex
from ckpd_fast.models.selective import SSM, Signals
from ckpd_fast.storage import migrations


def test_the_frame_is_a_simplex():
    frame = simplex(7, 20)
    torch.testing.assert_close(frame @ frame.T, (7 * torch.eye(7) - 1) / 6)


@pytest.mark.parametrize("block", ["ss2d", "ssm"])
def test_the_incremental_branch_starts_silent_and_can_learn(device, block):
    head = EtfHead(EtfSettings(block=block, hidden=12, width=8, states=3, delta_rank=2, vertices=4), 3, 6).to(device)
    maps = torch.randn(2, 3, 3, 6, device=device)
    head.grow(3)
    before = head(maps)
    head.grow(4)  # past the frame's last vertex
    after = head(maps)
    assert after.shape == (2, 7)
    torch.testing.assert_close(after[:, :3], before)
    after.sum().backward()
    assert head.projector.incremental.block.in_proj.weight.grad[8:].all()


def test_ssm_treats_its_four_orders_alike():
    block, tokens = SSM(6, 3, 2), torch.randn(2, 3, 4, 6)
    for turn in (lambda x: x.transpose(1, 2), lambda x: x.flip(1, 2)):
        torch.testing.assert_close(block(turn(tokens))[0], turn(block(tokens)[0]))


def test_suppression_and_separation():
    signals = Signals(torch.randn(5, 3, 4), torch.randn(5, 3, 4), torch.randn(5, 3, 2), torch.randn(5, 3, 2))
    novel = torch.tensor([False, True, False, True, True])
    moments = losses.signal_moments(signals, novel)
    gates = [signals.gate[rows].norm() / signals.gate[rows].numel() for rows in (~novel, novel)]
    torch.testing.assert_close(losses.suppression(moments), torch.stack(gates))
    cosines = [F.cosine_similarity(s[~novel].mean((0, 1)), s[novel].mean((0, 1)), dim=0).abs() for s in signals[1:]]
    torch.testing.assert_close(losses.separation(moments, 4, 2), sum(cosines))
    assert losses.separation(losses.signal_moments(signals, torch.ones_like(novel)), 4, 2) == 0


def test_the_prototype_head_is_cosine_to_whitened_means():
    head, means, spread, x = PrototypeHead(PrototypeSettings(), 3), *torch.randn(3, 9, 6)
    scatter = spread.T @ spread
    head.grow(9)
    head.fit(ClassStatistics(means, torch.full((9,), 5), scatter))
    root = torch.linalg.cholesky(torch.linalg.inv(scatter + scatter.trace() / 6 * torch.eye(6)))
    ours, prototypes = (F.normalize((rows - means.mean(0)) @ root, dim=1) for rows in (x, means))
    torch.testing.assert_close(head(x), ours @ prototypes.T)


def test_debias_gives_a_few_shot_mean_the_cosine_of_a_true_one():
    true, noise = F.normalize(torch.randn(2, 400), dim=1), 0.1
    means = torch.cat([true, -true, true + noise * torch.randn(2, 400) / 5**0.5])
    statistics = ClassStatistics(means, torch.tensor([10**6] * 4 + [5] * 2), noise**2 * torch.eye(400))
    ratios = []
    for debias in (0, 1):
        head = PrototypeHead(PrototypeSettings(debias=debias), 200)
        head.grow(4)
        head.grow(2)
        head.fit(statistics)
        scores = head(true)
        ratios.append((scores[:, 4:].diagonal() / scores[:, :2].diagonal()).mean().item())
    assert ratios == pytest.approx([1.8**-0.5, 1], abs=0.05)


@pytest.mark.parametrize(("setting", "slopes"), [("suppress_base", [1, 0]), ("excite_novel", [0, -1])])
def test_the_gate_is_pushed_down_on_base_rows_and_up_on_novel_ones(setting, slopes):
    head = EtfHead(EtfSettings(hidden=4, width=4, states=2, delta_rank=2, **{setting: 1}), 2, 4)
    moments = torch.rand(2, 10).add(1).requires_grad_()
    head.batch_loss(moments).backward()
    assert moments.grad[:, 1].sign().tolist() == slopes


def rival(name, channels=8):
    return HEADS.find("head", name)(Config(rival=RivalSettings(width=40, shrinkage=1)), 2, channels)


def teach(head, features, labels, new):
    head.grow(new)
    head.fit(
        ClassStatistics(torch.randn(head.classes, features.shape[1]), torch.ones(head.classes), rows=(features, labels))
    )
    return head


def reloaded(head, name, without=()):
    other = rival(name)
    other.grow(head.classes)
    return loaded(other, head, without)


def loaded(blank, head, without):
    """`blank` with the tensors of `head`, from a model of format 1 that lacks some."""
    model = torch.nn.ModuleDict({"head": blank, "memory": torch.nn.Module()})
    stored = {f"head.{key}": value for key, value in head.state_dict().items() if key not in without}
    model.load_state_dict(migrations.weights({"format_version": 1}, stored, model))
    return blank


@pytest.mark.parametrize("name", ["simplecil", "fecam", "ranpac"])
def test_images_given_one_at_a_time_count_as_if_given_at_once(name):
    base = teach(rival(name), torch.randn(60, 16), torch.arange(60) % 6, 6)
    features, labels, x = torch.randn(21, 16) + 1, torch.full((21,), 6), torch.randn(9, 16)
    together = teach(copy.deepcopy(base), features, labels, 1)
    head = teach(base, features[:1], labels[:1], 1)
    for row in range(1, 21):
        head = teach(reloaded(head, name), features[row, None], labels[:1], 0)
    torch.testing.assert_close(head(x), together(x), rtol=1e-3, atol=1e-3)


def test_ranpac_weighs_an_extended_class_like_any_other_after_forgetting():
    head = teach(rival("ranpac"), torch.randn(30, 16), torch.arange(30) % 3, 3)
    own = head.features[head.owners == 2]
    head.keep(torch.tensor([0, 2]))
    more = torch.randn(5, 16)
    teach(head, more, torch.ones(5, dtype=torch.int64), 0)
    hidden = (torch.cat([own, F.normalize(more[:, :8], dim=1)]) @ head.projection).relu()
    torch.testing.assert_close(head.targets[1], hidden.mean(0))


def test_ranpac_stored_without_features_scores_alike_and_still_extends():
    head, x = teach(rival("ranpac"), torch.randn(30, 16), torch.arange(30) % 3, 3), torch.randn(6, 16)
    old, labels = reloaded(head, "ranpac", without=("features", "owners", "damping")), torch.zeros(6, dtype=torch.int64)
    assert torch.equal(old(x), head(x))
    together = teach(copy.deepcopy(old), x, labels, 0)
    for row in range(6):
        teach(old, x[row, None], labels[:1], 0)
    torch.testing.assert_close(old(x), together(x), rtol=1e-3, atol=1e-3)


def test_fecam_never_holds_the_offsets_to_all_classes():
    head, x = teach(rival("fecam", 32), torch.randn(400, 64), torch.arange(400) % 200, 200), torch.randn(500, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        scores = head(x)
    assert scores.nbytes <= max(event.self_cpu_memory_usage for event in profile.events()) <= 2 * scores.nbytes


def test_a_head_stored_without_its_damping_blends_as_one_with_it():
    means, spread, x = torch.randn(3, 5, 12)
    counts, head = torch.full((5,), 5), PrototypeHead(PrototypeSettings(debias=1), 6)
    head.grow(3)
    head.fit(ClassStatistics(means[:3], counts[:3], spread.T @ spread))
    (old := PrototypeHead(head.settings, 6)).grow(3)
    loaded(old, head, without=("damping",))
    assert not old.damping
    for each in (head, old):
        each.grow(2)
        each.fit(ClassStatistics(means, counts, x.T @ x, 0.4))
    torch.testing.assert_close(old.noise, head.noise)
    torch.testing.assert_close(old(x), head(x))


def clusters(centres, each, noise=0.05):
    labels = torch.arange(len(centres)).repeat_interleave(each)
    return centres[labels] + noise * torch.randn(len(labels), centres.shape[1]), labels


def fitted(centres, new, **settings):
    head = PrototypeHead(PrototypeSettings(**settings), centres.shape[1] // 2)
    head.grow(len(centres))
    head.fit(ClassStatistics(centres, torch.full((len(centres),), 9), 0.05**2 * torch.eye(centres.shape[1])))
    head.grow(new)
    return head


def test_a_small_base_keeps_its_classes_when_many_are_added():
    centres, accuracies = F.normalize(torch.randn(24, 100), dim=1) / 3, []
    x, labels = clusters(centres[:4], 50)
    for settings in ({}, {"recentre": True, "between_classes": 60}):
        head = fitted(centres[:4], 20, between=3, **settings)
        head.fit(ClassStatistics(centres, torch.full((24,), 9)))
        accuracies.append(float((head(x).argmax(1) == labels).float().mean()))
    torch.testing.assert_close(head.centre, centres.mean(0))
    assert accuracies[0] < 0.8 and accuracies[1] > 0.97
