"""Tests of the parsers for label-set, pair and threshold files."""

import json

import numpy as np
import pytest
from PIL import Image

from fissure.engine import InputError
from fissure.engine.data.images import open_images
from fissure.engine.data.label_sets import read_label_sets
from fissure.engine.data.pairs import open_pairs
from fissure.engine.data.thresholds import read_thresholds

CLASS_NAMES, EXPECTED_SETS = ("cat", "dog", "hot dog"), ["0 2", "none", "1"]
ARRAY_DATASET = open_images(np.zeros((3, 4, 4, 3), np.uint8))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for level, name in enumerate("abc"):
        Image.new("RGB", (4, 4), (level,) * 3).save(directory / f"{name}.png")
    return open_images(directory)


@pytest.fixture
def write_file(tmp_path):
    def write_table(content):
        path = tmp_path / ("table.csv" if isinstance(content, str) else "table.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return write_table


@pytest.mark.parametrize(
    "content",
    [
        "image,hot dog,Cat,dog,fold\nc.png,0,0,1,1\na.png,1,1,0,0\nb.png,0,0,0,1\n",
        ",id,label_cat,label_dog,label_hot_dog\n0,a,True,False,True\n1,b,False,False,False\n2,c,False,True,False\n",
        "file cat dog hot_dog\na.png 1 -1 1\nb.png -1 -1 -1\nc.png -1 1 -1\n",
        "image,cat,dog,hot dog\na,1,,1\nb,,,\nc,,1,\n",
        "a.png,1,0,1\nb.png,0,0,0\nc.png,0,1,0\n",
        "cat,dog,hot dog\n1,0,1\n0,0,0\n0,1,0\n",
        "Image Index,Finding Labels,Age\na.png,cat|hot dog,3\nb.png,No Finding,1\nc.png,dog,2\n",
        "image_name,tags\na,cat hot_dog\nb,\nc,dog\n",
        'image,labels\na.png,"2,0"\nb.png,\nc.png,1\n',
        "image,labels\na.png,1 0 1\nb.png,0 0 0\nc.png,0 1 0\n",
        "image,labels\na.png,\"['cat', 'hot dog']\"\nb.png,[]\nc.png,['dog']\n",
        "image,labels\na.png,['cat' 'hot dog']\nb.png,[]\nc.png,['dog']\n",
        "image,label\na.png,cat\nc.png,dog\na.png,hot dog\nb.png,\n",
        "image,label,is_test\na.png,cat,1\nc.png,dog,0\na.png,hot dog,1\nb.png,,0\n",
        "image,label1,label2\na.png,cat,hot dog\nb.png,,\nc.png,dog,\n",
        "a.png,cat,hot dog\nb.png\nc.png,dog\n",
        {"c.png": ["dog"], "a.png": ["cat", "hot dog"], "b.png": []},
        {"a.png": [1, 0, 1], "b.png": [0, 0, 0], "c.png": [0, 1, 0]},
        [{"file_name": name, "labels": labels} for name, labels in (("a", [0, 2]), ("b", []), ("c", [1]))],
        [[0, 2], [], [1]],
    ],
)
def test_label_file_parses_to_one_label_set_per_image(images, write_file, content):
    assert read_label_sets(images, write_file(content), CLASS_NAMES, 3).texts == EXPECTED_SETS


@pytest.mark.parametrize(
    "labels",
    [
        np.float32([[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        np.bool([[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        [{"cat", "hot dog"}, (), ["dog"]],
        [np.array([2, 0]), [], [np.int64(1)]],
        ["cat;hot dog", "", "dog"],
    ],
)
def test_label_values_parse_to_one_label_set_per_image(labels):
    assert read_label_sets(ARRAY_DATASET, labels, CLASS_NAMES, 3).texts == EXPECTED_SETS


def test_index_list_is_not_read_as_one_hot_row(write_file):
    path = write_file({"0": [0, 1], "1": [1], "2": [1, 0]})
    assert read_label_sets(ARRAY_DATASET, path, CLASS_NAMES, 3).texts == ["0 1", "1", "0 1"]
    assert read_label_sets(ARRAY_DATASET, path, CLASS_NAMES, 3, offset=1).texts == ["1 2", "2", "1 2"]


def test_unnamed_model_takes_names_from_multi_hot_columns(images, write_file):
    label_sets = read_label_sets(images, write_file("image,x,y,z\na,1,0,1\nb,0,0,0\nc,0,1,0\n"), (), 3)
    assert (label_sets.texts, label_sets.class_names) == (EXPECTED_SETS, ("x", "y", "z"))


def test_hugging_face_label_lists_are_matched_by_name(tmp_path):
    datasets = pytest.importorskip("datasets")
    label_type = datasets.List(datasets.ClassLabel(names=["hot dog", "cat", "dog"]))
    dataset = datasets.Dataset.from_dict(
        {"image": [Image.new("RGB", (4, 4))] * 3, "labels": [[0, 1], [], [2]]},
        datasets.Features({"image": datasets.Image(), "labels": label_type}),
    )
    dataset.to_parquet(tmp_path / "test.parquet")
    for source in (dataset, tmp_path / "test.parquet"):
        assert read_label_sets(open_images(source), None, CLASS_NAMES, 3).texts == EXPECTED_SETS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,cat,dog\na,1,0\nb,0,0\nc,0,1\n", "no column for 'hot dog'"),
        ("image,cat,dog,hot dog\na,1,0,-1\nb,0,0,0\nc,0,1,0\n", "must contain 0 and 1"),
        ("image,cat,dog,hot dog\na,0.9,0,1\nb,0,0,0\nc,0,1,0\n", "must contain 0 and 1"),
        ("image,cat,dog,hot dog\na,,0,1\nb,0,0,0\nc,0,1,0\n", "must contain 0 and 1"),
        ("image,labels\na,\nb,\nc,\n", "lists no label"),
        ("image,label,value\na,cat,1\na,dog,0\nb,cat,0\nc,dog,1\n", "'value' may mark .* as absent"),
        ("image,labels\na,cat|owl\nb,\nc,dog\n", "no class is known for 'owl'"),
        ("image,labels\na,1 3\nb,\nc,2\n", "labels are 0 to 2.*--label-offset"),
        ("image,labels\na,1 0 0 1\nb,0 0 0 0\nc,0 1 0 0\n", "model's 3 labels"),
        ("image,labels\na,cat\nc,dog\n", "no row: 'b.png'"),
        ("image,labels\na,cat|dog\na,cat\nb,\nc,dog\n", "a.png is listed twice"),
        ("image,labels\nx.png,cat\ny.png,dog\nz.png,dog\n", "no column names the images"),
    ],
)
def test_invalid_label_file_raises_input_error(images, write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_label_sets(images, write_file(content), CLASS_NAMES, 3)


@pytest.mark.parametrize(
    "content",
    [
        "image,reference,match\na.png,b.png,1\na.png,c.png,0\nc.png,b.png,1\n",
        ",reference,same,query,note\n0,b,yes,a,x\n1,c,no,a,y\n2,b,yes,c,z\n",
        "left,right,is_same\na,b,TRUE\na,c,FALSE\nc,b,TRUE\n",
        "a.png b.png 1\na.png c.png -1\nc.png b.png 1\na.png b.png 1\n",
        [["a.png", "b.png", True], ["a.png", "c.png", False], ["c.png", "b.png", True]],
        [{"image1": a, "image2": b, "label": label} for a, b, label in ("ab1", "ac0", "cb1")],
    ],
)
def test_pair_file_parses_to_named_pairs(images, write_file, content):
    paired_images = open_pairs(images, write_file(content))
    assert paired_images.pairs == [(0, 1, True), (0, 2, False), (2, 1, True)]
    assert paired_images.names == ["a.png", "a.png#2", "c.png"]
    assert len({paired_images.get_digest(index) for index in range(3)}) == 3


def test_pair_row_indices_are_not_parsed_as_match_flags(write_file):
    assert open_pairs(ARRAY_DATASET, write_file("0,1,1\n1,0,0\n")).pairs == [(0, 1, True), (1, 0, False)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,reference\na,b\n", "no column says whether"),
        ("image,reference,different\na,b,1\n", "no column says whether"),
        ("image,reference,match\na,b,0.8\n", "contains '0.8'"),
        ("image,reference,match\na,b,\n", "contains ''"),
        ("image,reference,match\na,x,1\n", "no image 'x'"),
        ("image,reference,match\na,b,1\na,b,0\n", "both 1 and 0"),
    ],
)
def test_invalid_pair_file_raises_input_error(images, write_file, content, message):
    with pytest.raises(InputError, match=message):
        open_pairs(images, write_file(content))


@pytest.mark.parametrize(
    "content",
    [
        "label,f1,threshold\ndog,0.9,0.5\nhot dog,0.8,0.75\ncat,0.7,0.25\n",
        "Label;Threshold\ncat;0,25\ndog;50%\nhot dog;0,75\n",
        "cat,0.25\ndog,0.5\nhot dog,0.75\n",
        "1,0.5\n0,0.25\n2,0.75\n",
        "dog,cat,hot dog\n0.5,0.25,0.75\n",
        "0.25\n0.5\n0.75\n",
        "threshold\n0,25\n0,5\n0,75\n",
        "0.25, 0.5, 0.75",
        [0.25, 0.5, 0.75],
        {"thresholds": {"hot dog": 0.75, "cat": 0.25, "dog": 0.5}},
        [
            {"threshold": value, "name": name}
            for name, value in zip(CLASS_NAMES, (0.25, 0.5, 0.75), strict=True)
        ],
    ],
)
def test_threshold_file_parses_to_values_in_model_class_order(write_file, content):
    assert read_thresholds(write_file(content), CLASS_NAMES, 3) == (0.25, 0.5, 0.75)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,0.25\ndog,0.5\n", "no threshold for 'hot dog'"),
        ("cat,0.25\ndog,0.5\nowl,0.5\n", "no class is known for 'owl'"),
        ("cat,0.25\ndog,high\nhot dog,0.5\n", "'high' is not a number"),
        ("cat,0.25\ncat,0.3\ndog,0.5\nhot dog,0.5\n", "two thresholds"),
        ("0.25\n0.5\n", "2 thresholds, and the model 3"),
    ],
)
def test_invalid_threshold_file_raises_input_error(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_thresholds(write_file(content), CLASS_NAMES, 3)
