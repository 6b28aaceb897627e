import pytest

from bench import photos


def test_a_class_order_has_the_stated_sessions_and_scores_only_held_out_photos(tmp_path):
    for part, count in (("train", 16), ("test", 11)):
        for number in range(66):
            folder = tmp_path / part / f"kind {number % 3}" / f"class {number}"
            folder.mkdir(parents=True)
            for image in range(count):
                (folder / f"{image}.jpg").touch()
    job = photos.draw("groceries", tmp_path, "test", 0)
    classes = [{label for _, label in session} for session in job["sessions"]]
    assert [len(set(session)) for session in job["sessions"]] == [600, 40, 40, 40]
    assert [len(names) for names in classes] == [40, 8, 8, 8]
    assert {label for _, label in job["held_out"]} == set.union(*classes) and len(set(job["held_out"])) == 640
    assert all(path.startswith(str(tmp_path / "train")) for session in job["sessions"] for path, _ in session)
    assert all(path.startswith(str(tmp_path / "test")) for path, _ in job["held_out"])
    assert job == photos.draw("groceries", tmp_path, "test", 0) != photos.draw("groceries", tmp_path, "test", 1)
    with pytest.raises(SystemExit, match="holds no photos"):
        photos.draw("groceries", tmp_path, "val", 0)


def test_cars_for_tuning_and_for_testing_share_no_class(tmp_path):
    (tmp_path / "train_perfect_preds.txt").write_text("\n".join(str(1 + number % 196) for number in range(196 * 30)))
    jobs = {part: [photos.draw("cars", tmp_path, part, order) for order in range(3)] for part in ("val", "test")}
    classes = {part: {int(label[4:]) for job in own for _, label in job["held_out"]} for part, own in jobs.items()}
    assert (
        len(classes["test"]) == 75
        and classes["val"] <= set(range(40, 131))
        and not classes["test"] & set(range(40, 131))
    )
    job = jobs["test"][0]
    assert [len(session) for session in job["sessions"]] == [180, 25, 25] and len(job["held_out"]) == 400
    assert not set(job["held_out"]) & {pair for session in job["sessions"] for pair in session}
