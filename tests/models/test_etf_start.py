"""With `etf.shrinkage`, the projector reads whitened tokens and starts each session at the least-squares answer."""

import pytest
import torch
import torch.nn.functional as F

import ckpd_fast as ckpd
from ckpd_fast.config.schema import EtfSettings
from ckpd_fast.models.heads import ClassStatistics, EtfHead
from tests.tiny import pairs

WIDTH, CHANNELS = 8, 6


def head_of(classes, **settings):
    head = EtfHead(
        EtfSettings(hidden=12, width=WIDTH, states=3, delta_rank=2, vertices=7, shrinkage=1e-9, **settings), 3, CHANNELS
    )
    head.grow(classes)
    return head


def classes_of(count):
    """Maps (classes, images, 3, 3, channels). All classes have the same scatter, which is far from the identity."""
    noise = torch.randn(40, 3, 3, CHANNELS) @ torch.diag(torch.linspace(1, 6, CHANNELS))
    return 2 + torch.randn(count, 1, 1, 1, CHANNELS) + noise - noise.mean(0)


def statistics(maps):
    deviations = (maps - maps.mean(1, keepdim=True)).mean((2, 3)).flatten(0, 1)
    return ClassStatistics(maps.mean(1), torch.full((len(maps),), 40), deviations.T @ deviations / len(deviations))


def least_squares_cosines(head, maps):
    rows, frame = maps.mean((2, 3)).flatten(0, 1) - head.centre, head.frame[: len(maps)]
    outputs = rows @ torch.linalg.lstsq(rows, frame.repeat_interleave(maps.shape[1], 0)).solution
    return F.normalize(outputs, dim=1) @ frame.T


def test_the_base_session_starts_at_least_squares_over_its_images():
    head, maps = head_of(4), classes_of(4)
    head.fit(statistics(maps))
    torch.testing.assert_close(head(maps.flatten(0, 1)), least_squares_cosines(head, maps), atol=1e-3, rtol=0)


def test_a_later_session_starts_with_its_classes_nearer_their_vertices_and_only_once():
    head, maps = head_of(4), classes_of(6)
    head.fit(statistics(maps[:4]))
    head.grow(2)
    before = head(maps.mean(1)).diagonal()
    head.fit(statistics(maps))
    after = head(maps.mean(1))
    assert (after.diagonal()[4:] > before[4:]).all() and after.argmax(1).tolist() == list(range(6))
    head.fit(statistics(maps))
    assert head(maps.mean(1)).equal(after)


def test_whitening_again_after_training_changes_no_score():
    head, maps = head_of(4), classes_of(4)
    head.fit(statistics(maps))
    torch.nn.init.normal_(head.projector.base.block.in_proj.weight)
    before, first = head(maps[0]), head.whitening
    head.fit(statistics(maps @ torch.randn(CHANNELS, CHANNELS)))
    assert not torch.allclose(head.whitening, first, atol=0.01)
    torch.testing.assert_close(head(maps[0]), before, atol=1e-3, rtol=0)


def test_the_class_token_is_added_to_each_patch():
    tokens = torch.randn(2, 10, CHANNELS)
    assert head_of(2, class_weight=2).summarise(tokens)[1, 2, 2].equal(tokens[1, 9] + 2 * tokens[1, 0])


@pytest.mark.filterwarnings("ignore:.*nothing trains")
@pytest.mark.parametrize("steps", [0, 4])
def test_classes_are_known_from_the_start_and_through_a_save(recipes, tmp_path, steps):
    # This backbone's mean patch holds little but the mean colour, in which a linear map can part four classes.
    settings = {"etf.shrinkage": 0.35, "base.steps": steps, "session.steps": steps}
    learner, unseen = ckpd.Learner(recipes["etf"], settings), pairs("abce", 5, first=50)
    learner.learn(pairs("abc", 8))
    learner.save(tmp_path / "base")
    (learner := ckpd.Learner.load(tmp_path / "base")).learn(pairs("e", 4))
    learner.save(tmp_path / "later")
    result = learner.evaluate(unseen)
    assert result.base_accuracy >= 90 and result.novel_accuracy >= 90
    x = torch.rand(3, 3, 16, 16)
    assert ckpd.Learner.load(tmp_path / "later").model(x).equal(learner.model(x))


@pytest.mark.parametrize("classes", ["a", "abc"])
def test_classes_of_one_image_have_no_scatter_and_still_reach_their_vertices(recipes, classes):
    learner = ckpd.Learner(recipes["etf"], {"etf.shrinkage": 0.35, "base.steps": 1})
    learner.learn(pairs(classes, 1))
    assert (learner.model.head(learner.model.memory.means).diagonal() > 0.9).all()
