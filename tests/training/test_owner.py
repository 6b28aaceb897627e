"""Extending, forgetting, renaming and calibrating, from Python."""

import io
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, snapshot
from tests.tiny import pairs, picture

V1 = Path(__file__).parents[1] / "stored/v1"
FROZEN = {"base.steps": 0, "adapt.method": "freeze", "rival.width": 200}
HEADS = ["prototype", "simplecil", "fecam", "ranpac"]


def images(data):
    return [image for image, _ in data]


def frozen(recipes, *sessions, **settings):
    learner = ckpd.Learner(recipes["prototype"], FROZEN | settings)
    for data in sessions:
        learner.learn(data)
    return learner


@pytest.fixture(params=["etf", "prototype"])
def stored(request, tmp_path):
    """A folder of the first release, with the classes a to h."""
    return shutil.copytree(V1 / request.param, tmp_path / "model")


@pytest.mark.parametrize("head", HEADS)
def test_extending_gives_the_mean_of_all_images(recipes, head):
    learner = frozen(recipes, pairs("abc", 3), head=head)
    image = learner.model.memory.images[0].clone()
    record = learner.learn(pairs("a", 5, first=3) + pairs("d", 2), extend=True)
    assert (record["new_classes"], record["extended_classes"]) == (["d"], ["a"])
    assert learner.info()["images"] == {"a": 8, "b": 3, "c": 3, "d": 2}
    together = frozen(recipes, pairs("a", 8) + pairs("bc", 3) + pairs("d", 2))
    torch.testing.assert_close(learner.model.memory.means, together.model.memory.means)
    assert learner.model.memory.images[0].equal(image)


@pytest.mark.parametrize("head", ["etf", "prototype"])
def test_extending_teaches_a_class_another_look(recipes, head):
    learner = ckpd.Learner(recipes[head], {"session.steps": 100, "session.means": 16 * (head == "etf")})
    learner.learn(pairs("abcd", 8))
    other_look = [(image, "a") for image in images(pairs("x", 16))]
    assert learner.evaluate(other_look[12:]).accuracy < 50
    # The tiny backbone takes that look for another class's.
    learner.learn(other_look[:12], extend=True, trust_labels=True)
    assert learner.evaluate(other_look[12:]).accuracy == 100 and learner.classes == list("abcd")
    assert learner.evaluate(pairs("bcd", 5, first=50)).accuracy >= 90


@pytest.mark.parametrize("gone", ["b", "efgh", "abcd"])
def test_forgetting_leaves_the_other_classes_and_the_name_free(stored, gone):
    learner, x = ckpd.Learner.load(stored), torch.rand(3, 3, 8, 8)
    kept = [number for number, name in enumerate(learner.classes) if name not in gone]
    scores, image = learner.model(x), learner.model.memory.images[learner.classes.index(gone[0])].numpy().tobytes()
    learner.forget(list(gone))
    learner.save(stored)
    assert not any(
        image in path.read_bytes() or f'"{gone[0]}"'.encode() in path.read_bytes() for path in stored.iterdir()
    )
    learner = ckpd.Learner.load(stored)
    head, means = learner.model.head, learner.model.memory.means
    if head.uses_means:
        # The centre is a function of the means that remain, so it says nothing of the others.
        centre = means[: head.base_classes].mean(0) if head.base_classes > 2 else means.mean(0) * (1 - 1 / len(means))
        torch.testing.assert_close(head.centre, centre)
        assert head(means).argmax(1).tolist() == list(range(len(kept)))
    if not head.uses_means or gone == "efgh":
        torch.testing.assert_close(learner.model(x), scores[:, kept])
    learner.learn(pairs(gone[0], 2) + pairs(learner.classes[0], 1), extend=True)
    learner.save(stored)
    assert ckpd.Learner.load(stored).model(x).equal(learner.model(x)) and learner.classes[-1] == gone[0]
    assert 0 < learner.predict(x, probability=True, unknown=True)[0].probability <= 1


@pytest.mark.parametrize("head", HEADS)
def test_each_head_learns_forgets_and_is_stored(recipes, tmp_path, head):
    learner = frozen(recipes, pairs("abcd", 10), pairs("ef", 5), head=head)
    learner.forget("b")
    learner.save(tmp_path)
    learner = ckpd.Learner.load(tmp_path)
    assert learner.evaluate(pairs("acdef", 6, first=50)).accuracy >= 90
    assert learner.model.memory.owners.bincount().tolist() == [10, 10, 10, 5, 5]


@pytest.mark.parametrize("head", ["prototype", "ranpac"])
def test_forgetting_refits_the_head_as_if_the_class_had_never_been(recipes, head):
    settings = {"head": head, "prototype.recentre": True}
    forgot, never = (frozen(recipes, pairs("abcd", 10), pairs(later, 5), **settings) for later in ("efg", "eg"))
    forgot.forget("f")
    for name, tensor in never.model.head.state_dict().items():
        torch.testing.assert_close(forgot.model.head.state_dict()[name], tensor, rtol=1e-3, atol=1e-3, msg=name)


def test_a_new_model_sees_the_whole_picture(recipes):
    def wide(data):
        return [(ImageOps.pad(image, (48, 16), centering=(0, 0)), label) for image, label in data]

    assert frozen(recipes, wide(pairs("abcd", 6))).evaluate(wide(pairs("abcd", 5, first=50))).accuracy >= 90
    with pytest.raises(ValueError, match="6 of the 6 images of b are also images of a"):
        frozen(recipes, wide(pairs("abcd", 6)), **{"backbone.crop": 1})


def test_fecam_and_ranpac_follow_their_equations(recipes):
    data, x = pairs("abc", 10) + pairs("d", 4), torch.rand(5, 3, 16, 16)
    fecam, ranpac = (frozen(recipes, data[:30], data[30:], head=name).model for name in ("fecam", "ranpac"))
    seen, unseen = (fecam.backbone(t)[:, 0].double() for t in (torch.stack(list(map(to_tensor, images(data)))), x))
    seen, unseen, sizes = seen / seen.norm(dim=1)[:, None], unseen / unseen.norm(dim=1)[:, None], [10, 10, 10, 4]
    for number, own in enumerate(seen.split(sizes)):
        cov, off = own.T.cov(), 1 - torch.eye(32)
        cov = cov + 100 * (cov.diagonal().mean() * torch.eye(32) + (cov * off).sum().clamp(min=0) / off.sum() * off)
        correlation, offsets = (
            cov / cov.diagonal().outer(cov.diagonal()).sqrt(),
            unseen - own.mean(0) / own.mean(0).norm(),
        )
        distances = (offsets * torch.linalg.solve(correlation, offsets.T).T).sum(1)
        torch.testing.assert_close(-2 * fecam(x)[:, number], distances.float(), rtol=1e-2, atol=0)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    hidden, projected = ((f @ ranpac.head.projection.double()).relu() for f in (seen, unseen))
    weighted = hidden.T / torch.tensor(sizes)[labels]
    solution = torch.linalg.solve(
        weighted @ hidden + ranpac.head.ridge * torch.eye(200), weighted @ torch.eye(4).double()[labels]
    )
    torch.testing.assert_close(ranpac(x), (projected @ solution).float(), rtol=0, atol=1e-2)


def test_a_bad_edit_changes_nothing_and_a_stale_learner_cannot_undo_one(stored):
    learner, stale = ckpd.Learner.load(stored), ckpd.Learner.load(stored)
    before = snapshot(learner.model)
    for edit, message in (
        (lambda: learner.forget(["a", "bb"]), "no class 'bb'; did you mean 'b'"),
        (lambda: learner.forget(learner.classes), "every class"),
        (lambda: learner.rename("a", "b"), "already has a class 'b'"),
        (lambda: learner.rename("a", " "), "empty"),
        (lambda: learner.learn(pairs("a", 1)), "--extend"),
    ):
        with pytest.raises(ValueError, match=message):
            edit()
    assert_unchanged(learner.model, before)
    learner.rename("a", "e\u0301")
    learner.save(stored)
    with pytest.raises(FileExistsError, match="saving would lose them"):
        stale.save(stored)
    assert ckpd.Learner.load(stored).classes == list("ébcdefgh")


@pytest.mark.parametrize(("first", "count"), [("a", 1), ("a", 5), ("ab", 1), ("ab", 3)])
def test_a_start_from_one_or_two_classes(recipes, first, count):
    learner = ckpd.Learner(recipes["prototype"], {"session.whiten": 1, "adapt.method": "freeze", "base.max_epochs": 2})
    learner.learn(pairs(first, count))
    assert 0 < learner.predict(picture("a", 9), probability=True)[0].probability <= 1
    for label in "xyz":
        learner.learn(pairs(label, 5))
    assert min(learner.evaluate(pairs(f"{first}xyz", 10, first=50)).per_class.values()) >= 80


def noisy(labels, count, first=0):
    def blurred(label, index):
        noise = np.random.default_rng([index, 1, *label.encode()]).normal(0, 50, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
        return Image.fromarray((np.asarray(picture(label, index)) + noise).clip(0, 255).astype(np.uint8))

    return [(blurred(label, index), label) for label in labels for index in range(first, first + count)]


def test_probabilities_say_how_often_an_answer_is_right(recipes):
    base, novel = "abcdefghijkl", "mnopqrstuv"
    learner = frozen(recipes, noisy(base, 60), noisy(novel, 5))
    for labels in (base, novel):
        data = noisy(labels, 60, first=100)
        answers = learner.predict(images(data), probability=True)
        right = np.mean([answer.label == label for answer, (_, label) in zip(answers, data, strict=True)])
        assert 0.2 < right < 0.95 and abs(np.mean([answer.probability for answer in answers]) - right) < 0.12
    every = learner.predict(picture("a", 0), top_k=99, probability=True)
    assert sum(answer.probability for answer in every) == pytest.approx(1, abs=1e-4)


def test_unknown_images_get_no_label(recipes):
    learner = frozen(recipes, pairs("abcdef", 30), pairs("gh", 5))

    def accepted(labels):
        return np.mean([bool(p.label) for p in learner.predict(images(pairs(labels, 20, first=50)), unknown=True)])

    assert accepted("abcdefgh") >= 0.88 and accepted("stuvwxyz") <= 0.5


def test_a_new_class_that_looks_like_an_old_one_is_reported(recipes):
    twins = [(image, "twin") for image in images(pairs("b", 5, first=50))]
    found = frozen(recipes, pairs("abcdefgh", 20)).learn(twins + pairs("klmn", 5))["confusable"]
    shares = {(pair["class"], pair["with"]): pair["share"] for pair in found}
    assert shares["twin", "b"] > 0.3 and shares["b", "twin"] > 0.3 and len(set(map(frozenset, shares))) < 5


def test_bytes_and_open_files(recipes, tmp_path):
    learner = frozen(recipes, pairs("abc", 4))
    picture("b", 9).save(path := tmp_path / "x.png")
    (expected,) = learner.predict(path)
    with path.open("rb") as file:
        assert learner.predict(file) == [expected]
    for source in (path.read_bytes(), io.BytesIO(path.read_bytes()), [bytearray(path.read_bytes())]):
        assert learner.predict(source) == [expected._replace(image="#0")]
    with pytest.raises(ValueError, match="cannot read the image #1"):
        learner.predict([path, b"junk"])
    with pytest.warns(UserWarning, match="skipped: cannot read the image #0"):
        assert learner.predict([b"junk", path], skip_bad=True) == [expected]


def test_a_stream_keeps_nothing(recipes):
    learner, taken = frozen(recipes, pairs("abc", 4)), []
    stream = learner.stream(taken.append(1) or np.zeros((64, 64, 3), np.uint8) for _ in range(2000))
    next(stream)
    assert len(taken) <= 64
    tracemalloc.start()
    try:
        assert sum(1 for _ in stream) == 1999 and tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()
