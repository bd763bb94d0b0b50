"""Tests of label parsing: one-hot columns, JSON Lines, arbitrary column headers and numeric class names."""

import numpy as np
import pytest

from fissure.engine.core.errors import InputError
from fissure.engine.data.images import open_images
from fissure.engine.data.labels import read_labels
from fissure.engine.data.splits import open_evaluation_images
from fissure.engine.preflight.label_mapping import list_label_mappings

IMAGE_PATHS = ["a.png", "b.png", "c.png"]
CLASS_NAMES = ["ant", "bee", "cat"]


@pytest.fixture
def parse_labels(tmp_path):
    def parse_labels(content, names=CLASS_NAMES, column=None, files=IMAGE_PATHS, name="labels.csv"):
        (tmp_path / name).write_text(content)
        labels = read_labels(open_images(files), tmp_path / name, names, 3, column=column)
        return {key: indices.tolist() for key, indices in labels.interpretations.items()}

    return parse_labels


@pytest.mark.parametrize(
    "content",
    [
        "filename, bee, cat, ant\na.png, 0, 1, 0\nb.png, 0, 0, 1\nc.png, 1, 0, 0\n",
        "image;Unlabeled;ant;bee;cat\na.png;0;0,0;0;1,0\nb.png;0;1;0;0\nc.png;0;0;1;0\n",
        ",file,width,label_ant,label_bee,label_cat\n0,a,9,False,False,True\n1,b,9,True,False,False\n"
        "2,c,9,False,True,False\n",
        "Bild,ant,bee,cat\na.png,,,1\nb.png,1,,\nc.png,,1,\n",
        "filename,1,0,2\na.png,0,0,1\nb.png,0,1,0\nc.png,1,0,0\n",
        "ant,bee,cat\n0,0,1\n1,0,0\n0,1,0\n",
        '{"file_name": "c.png", "label": 1}\n\n'
        '{"label": 2, "file_name": "a.png"}\n{"file_name": "b", "label": 0}',
        '["a.png", "cat"]\n["b.png", "ant"]\n["c.png", "bee"]\n',
        '[{"file": "a", "label": [0, 0, 1]}, {"file": "b", "label": [1, 0, 0]}, '
        '{"file": "c", "label": [0, 1, 0]}]',
        '{"file": "a", "labels": ["cat"]}\n{"file": "b", "labels": ["ant"]}\n'
        '{"file": "c", "labels": ["bee"]}\n',
        "annotator,choice,id,image,lead_time\n1,cat,50,/u/a.png,2.0\n"
        "1,ant,51,/u/b.png,2.1\n1,bee,52,/u/c.png,2\n",
        "Datei,Notiz,Art\na.png,x,cat\nb.png,x,ant\nc.png,y,bee\n",
        "image,is_train,is_test,split,kind\na,1,0,train,cat\nb,0,1,test,ant\nc,0,1,val,bee\n",
        "image,checked,blurred,kind\na,1,0,cat\nb,1,0,ant\nc,1,0,bee\n",
        "old/a.JPEG,2\nb.jpg,0\nc.png,1\nc.jpg,2\n",
    ],
)
def test_label_layouts_parse_to_same_indices(parse_labels, content):
    assert next(iter(parse_labels(content).values())) == [2, 0, 1]


def test_one_hot_class_name_may_equal_a_standard_column_header(parse_labels):
    content = "file,x,y,z\na,0,0,1\nb,1,0,0\nc,0,1,0\n"
    assert parse_labels(content, ["x", "y", "z"]) == {"name": [2, 0, 1]}
    assert parse_labels("file,label,blurred\na,0,1\nb,1,0\nc,0,1\n") == {"index": [0, 1, 0]}


def test_one_hot_columns_of_unnamed_classes_use_column_or_sort_order(parse_labels):
    content = "file,cat,ant,bee\na,1,0,0\nb,0,1,0\nc,0,0,1\n"
    assert parse_labels(content, None) == {"stored-order": [0, 1, 2], "name-order": [2, 0, 1]}


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("image,label,Fine Label\na,0,2\nb,0,0\nc,0,1\n", "fine_label"),
        ("Bild,Art,Notiz\na,cat,x\nb,ant,x\nc,bee,x\n", "Art"),
        ("a.png,0,2\nb.png,0,0\nc.png,0,1\n", "3"),
        ("image,label,label\na,0,2\nb,0,0\nc,0,1\n", "3"),
    ],
)
def test_label_column_option_selects_column(parse_labels, content, column):
    assert list(parse_labels(content, column=column).values()) == [[2, 0, 1]]


@pytest.mark.parametrize(
    ("content", "column", "cause"),
    [
        ("image,fold,kind\na,0,cat\nb,1,ant\nc,2,bee\n", None, "'fold', 'kind'.*--label-column"),
        ("image,fold,kind\na,0,x\nb,1,x\nc,2,y\n", None, "'fold', 'kind'.*--label-column"),
        ("image,fold,kind\na,0,cat\nb,1,ant\nc,2,bee\n", "sort", "'sort', but the columns are 'image'"),
        ("image,ant,bee,cat\na,1,1,0\nb,0,1,0\nc,0,0,1\n", None, "not one-hot"),
        ("image,ant,bee,cat\na,0,0,0\nb,0,1,0\nc,0,0,1\n", None, "no label: 'a.png'"),
        ("image,label\na,\nb,\nc,\n", None, "label column is empty"),
        ("image,ant,wolf\na,1,0\nb,0,1\nc,0,1\n", None, "no class is known for 'wolf'"),
        ('{"file": "a", "label": 1}\n{"file": "b"\n', None, "in line 2"),
        ("a.jpg,1\na.bmp,2\nb.jpg,1\nc.jpg,1\n", None, "a.png is listed twice"),
    ],
)
def test_undetermined_labels_raise_input_error(parse_labels, content, column, cause):
    with pytest.raises(InputError, match=cause):
        parse_labels(content, column=column)


def test_label_column_without_table_raises_input_error():
    with pytest.raises(InputError, match="no label table"):
        read_labels(open_images(IMAGE_PATHS), None, CLASS_NAMES, 3, column="kind")


def test_numbers_that_cannot_be_indices_are_class_names(parse_labels):
    interpretations = parse_labels("100\n5\n20\n", None)
    assert (interpretations["number-order"], interpretations["name-order"]) == ([2, 0, 1], [0, 2, 1])
    assert parse_labels("1.5\n0.5\n1\n", None) == {"number-order": [2, 0, 1]}
    assert parse_labels("3\n1\n2\n", None) == {"index": [3, 1, 2]}
    assert parse_labels("0\n1\n22\n", None) == {"index": [0, 1, 22]}


def test_label_mapping_includes_directory_names():
    labels = read_labels(open_images(["dog/a.png", "cat/b.png"]), None, None, 2)
    assert list_label_mappings(labels, 2, 0, None, None)[0].class_names == {"0": "cat", "1": "dog"}
    labels = read_labels(open_images(["1/a.png", "0/b.png"]), None, None, 2)
    assert list_label_mappings(labels, 2, 0, None, None)[0].class_names == {}


@pytest.mark.parametrize("key_format", ["{split}_{role}", "{role}_{split}"])
def test_npz_split_selects_its_images_and_labels(tmp_path, key_format):
    path, arrays = tmp_path / "d.npz", {}
    for image_count, split in enumerate(("train", "val", "test", "shifted"), 2):
        arrays[key_format.format(split=split, role="images")] = np.full((image_count, 6, 8), 50, np.uint8)
        arrays[key_format.format(split=split, role="labels")] = np.full((image_count, 1), image_count)
        arrays[key_format.format(split=split, role="coarse")] = np.ones(image_count, int)
    np.savez(path, **arrays)
    for split, image_count in ((None, 4), ("train", 2), ("validation", 3), ("shifted", 5)):
        images = open_evaluation_images(path, split)
        assert ("only 'test' is used" in "".join(images.notes)) == (split is None)
        assert (
            read_labels(images, None, None, 9).interpretations["index"].tolist()
            == [image_count] * image_count
        )
        assert read_labels(images, None, None, 9, column="coarse").texts == ["1"] * image_count
    assert open_images(path).split == "train"
    with pytest.raises(InputError, match="'extra', but the splits are 'test', 'train', 'val'"):
        open_evaluation_images(path, "extra")


def test_split_option_selects_directory_or_raises_input_error(tmp_path):
    for name in ("set/train/a", "set/test/a", "set/shifted/a"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").touch()
    for split in ("train", "shifted"):
        assert open_evaluation_images(tmp_path, split).names == [f"set/{split}/a/0.png"]
    pooled_names = [f"set/{split}/a/0.png" for split in ("shifted", "test", "train")]
    assert open_evaluation_images(tmp_path, "all").names == pooled_names
    with pytest.raises(InputError, match="the splits are 'shifted', 'test', 'train'"):
        open_evaluation_images(tmp_path, "val")
    with pytest.raises(InputError, match="has no splits"):
        open_evaluation_images(np.zeros((2, 6, 8), np.uint8), "test")
