"""Folders as they really come give the same batches as a clean one, or an error that says why."""

import io
import shutil
import sys
import unicodedata

import pytest

from keras_cdm import images
from tests.helpers import once
from tests.images.helpers import assert_same, contents, write


@once
def test_a_tenth_of_each_class_is_held_out_and_epochs_differ(tmp_path):
    root = write(tmp_path, count=20)
    (x, y, held_x, held_y), names = contents(root)
    assert names == ["café", "train"] and x.shape == (36, 16, 16, 3) and x.dtype == "uint8"
    assert held_y.tolist() == [0, 0, 1, 1] and (x[:, 0, 0, 2] == 200 * y).all()
    assert len({image.tobytes() for image in (*x, *held_x)}) == 40
    train = images.load(root, 16, 36)[0]
    [(_, first)], [(_, second)] = train.as_numpy_iterator(), train.as_numpy_iterator()
    assert len(train) == 1 and (first != second).any()


@once
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Train", "Valid"),
        ("train", "validation"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "val"),
        ("data/TrainingData", "data/valset"),
        ("train2017", "val2017/images"),
    ],
)
def test_a_given_split_is_used(train, val, tmp_path):
    write(tmp_path / train, "abc", 4), write(tmp_path / val, "bc", 3)
    (_, y, _, held_y), names = contents(tmp_path)
    assert names == list("abc") and len(y) == 12 and held_y.tolist() == [1, 1, 1, 2, 2, 2]


@once
def test_validation_is_preferred_to_test_however_they_are_spelled(tmp_path):
    for count, name in enumerate(["valid_set", "test", "train"], 1):
        write(tmp_path / name, "ab", count)
    (*_, held_y), _ = contents(tmp_path)
    assert len(held_y) == 2


@once
def test_a_training_split_among_other_folders(tmp_path):
    write(tmp_path / "photos" / "train"), write(tmp_path / "photos", ["docs", "logos", "plots"], 1)
    assert_same(tmp_path / "photos", tmp_path)


@once
def test_other_splits_are_passed_over_aloud(tmp_path, capsys):
    for count, name in enumerate(["val", "test", "extra", "train_old", "train"], 1):
        write(tmp_path / name, "ab", count)
    (_, y, _, held_y), _ = contents(tmp_path)
    assert (len(y), len(held_y)) == (10, 2)
    assert "passed over: train_old/ (8), extra/ (6), test/ (4)" in capsys.readouterr().out


@once
@pytest.mark.parametrize("beside", [[], ["seg_pred/seg_pred"], ["test/test"]])
def test_a_training_split_with_no_labelled_one_beside_it(beside, tmp_path):
    write(tmp_path / "photos" / "train" / "train"), write(tmp_path / "photos", beside)
    assert_same(tmp_path / "photos", tmp_path)


@once
@pytest.mark.parametrize(
    "folders",
    [
        "learn/a learn/b check/a check/b",
        "one/one/a one/one/b one/one/c two/a two/b loose",
        "train_1/a train_1/b train_2/a train_2/b",
        "a/train a/test b/train b/test",
        "train test1",
        "training_set/a test_set/a",
        "data/train/a data/train/b data/test/a data/test/b figures",
        "a b c val/a val/b val/c",
        "flowers/a flowers/b flowers/flowers/a flowers/flowers/b",
    ],
)
def test_splits_never_become_classes(folders, tmp_path):
    with pytest.raises(ValueError, match="splits"):
        contents(write(tmp_path, folders.split(), 2))


@once
@pytest.mark.parametrize(
    "folders",
    [
        "$1 $5",
        "a/images b/images",
        "bullet_train car test_tube van",
        "a/x a/misc b/y b/misc",
        "bus car van train/steam train/diesel",
        "golf/1 golf/2 polo/3 polo/4 weight_training/5 weight_training/6 yoga/7",
        "cat/cat cat/dog_and_cat dog",
    ],
)
def test_classes_that_look_like_something_else(folders, tmp_path):
    names = contents(write(tmp_path, folders.split(), 2))[1]
    assert names == sorted({folder.split("/")[0] for folder in folders.split()})


@once
def test_it_shows_classes_merged_folders_and_other_files(tmp_path, capsys):
    write(tmp_path, ["fruit/apple", "fruit/pear", "vegetable/leek"])
    (tmp_path / "scans").mkdir(), (tmp_path / "scans" / "1.dcm").touch()
    contents(tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        f"Read 13 training images from '{tmp_path.resolve()}', and 2 to validate.",
        "2 classes: fruit (9), vegetable (4)",
        "Several folders were merged into each of these classes: fruit",
        "Files passed over: *.dcm (1)",
    ]


@once
def test_names_that_the_output_cannot_encode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert contents(write(tmp_path, "犬猫"))[1] == ["犬", "猫"]
    output.seek(0)
    assert r"\u732b (4)" in output.read()


@once
def test_a_hundred_classes_are_shown_by_their_largest_and_smallest(tmp_path, capsys):
    write(tmp_path, [f"c{index}" for index in range(98)], 1), write(tmp_path, ["big", "mid"], 4)
    contents(tmp_path)
    [_, line] = capsys.readouterr().out.splitlines()
    assert line.startswith("100 classes: big (3), mid (3), ") and line.endswith("c97 (1)")
    assert "90 more" in line and len(line) < 130


@once
@pytest.mark.parametrize(
    "links",
    [
        {"café/loop": "."},
        {"café/up": "..", "train/higher": "../.."},
        {"café/there": "../train", "train/back": "../café"},
        {"alias": "train", "café/00.png": "../train/0.png", "café/self": "self"},
    ],
)
def test_a_linked_file_counts_once_and_in_its_own_class(links, tmp_path):
    root = write(tmp_path / "photos")
    write(tmp_path / "elsewhere", "z")
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert_same(root, tmp_path)


@once
def test_links_may_make_the_splits_but_not_share_images(tmp_path):
    write(tmp_path / "all", "ab")
    (tmp_path / "train").mkdir(), write(tmp_path / "val", "ab", 1)
    for name in "ab":
        (tmp_path / "train" / name).symlink_to(f"../all/{name}")
        (tmp_path / "val" / name / "copy.png").symlink_to(f"../../all/{name}/1.png")
    (_, y, _, held_y), _ = contents(tmp_path)
    assert (len(y), len(held_y)) == (10, 2)


@once
def test_an_archive_with_its_litter(tmp_path):
    root = tmp_path / "download"
    inner = write(root / "photos" / "train", (unicodedata.normalize("NFD", "café"), "train"))
    write(root / "photos", ["test"])  # without labels
    for name in [
        "Thumbs.db",
        "._0.png",
        "notes.txt",
        "a.pdf",
        ".ipynb_checkpoints/0.png",
        "$RECYCLE.BIN/0.png",
    ]:
        for folder in (inner, inner / "train", root / "__MACOSX" / "photos"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(b"litter")
    assert_same(root, tmp_path)


@once
def test_folders_that_cannot_work_say_why(tmp_path):
    write(tmp_path / "train", "ab"), write(tmp_path / "val", "bc")
    with pytest.raises(ValueError, match=r"no training images: \['c'\]"):
        contents(tmp_path)
    shutil.rmtree(tmp_path / "train" / "b")
    with pytest.raises(ValueError, match="two or more class folders"):
        contents(tmp_path / "train")
    with pytest.raises(NotADirectoryError, match="is a file"):
        contents(tmp_path / "train" / "a" / "0.png")
    with pytest.raises(ValueError, match="size=0"):
        images.load(tmp_path, 0, 4)
