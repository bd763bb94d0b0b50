import csv
import io
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fissure.engine.core.errors import InputError
from fissure.engine.data import text
from fissure.engine.data.images import open_images
from fissure.engine.data.labels import read_class_names, read_labels

IMAGE_PATHS = ["cat/a.png", "cat/b 2.png", "dog/é.jpg"]
CLASS_NAMES = ["tench, Tinca tinca", "golden retriever", "crane", "crane", "Cardigan, corgi", "cardigan"]


def open_file_dataset(names):
    """`read_labels` does not open images, so the files need not exist."""
    return open_images(names)


def create_array_dataset(image_count):
    return open_images(np.zeros((image_count, 6, 8), np.uint8))


def convert_to_lists(interpretations):
    assert all(indices.dtype == np.int64 for indices in interpretations.values())
    return {key: indices.tolist() for key, indices in interpretations.items()}


@pytest.fixture(scope="module")
def load_labels(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")

    def load_labels(content, images=None, names=CLASS_NAMES, classes=None, suffix=None):
        path = directory / f"labels{suffix or ('.csv' if isinstance(content, str | bytes) else '.json')}"
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labels(images or open_file_dataset(IMAGE_PATHS), path, names, classes)

    return load_labels


@pytest.mark.parametrize(
    "content",
    [
        "image,label\ndog/é.jpg,4\ncat/a.png,1\ncat/b 2.png,0\n",
        "\ufeffFile Name;Class ID\r\n\r\na.png;1,0\r\n;\r\nb 2.png;0,0\r\né.jpg;4,0\r\n",
        "sep=;\nMy labels, checked;;\nExported;2024;\nlabel;note;image\n1;x;A.PNG\n0;;b 2\n4;y;é\n",
        "C:\\data\\cat\\a.png\t1.0\n.\\cat\\b 2.png\t0\n/data/dog/é.jpg\t4.0e+00\n",
        unicodedata.normalize("NFD", 'a.png , 1\n"b 2.png", "0"\né.jpg,4\na.png,1.0\n'),
        "image label\na.png 1\nb 2.png   0\né.jpg 4\n",
        "Bild,Klasse\na.png,1\nb 2.png,0\né.jpg,4\n",
        ",id,filename,target\n0,7,a.png,1\n1,8,b 2.png,0\n2,9,é.jpg,4\n",
        "a.png,1,extra\nb 2.png,0,extra\né.jpg,4,extra\n",
        "a.png,1E+00\nb\xa02.png,0E+00\né.jpg,4E+00\n",
        "Labels\n1\n0\n4\n",
        {"a.png": 1, "b 2.png": "0", "é.jpg": 4.0},
        {"labels": [["a.png", 1], ["b 2.png", 0], ["é.jpg", 4]]},
        {"image": ["é", "a", "b 2"], "label": [4, 1, 0]},
        [{"file": "é", "label": 4}, {"label": 1, "file": "a"}, {"file": "b 2", "label": 0, "size": 3}],
        [1, 0, 4],
    ],
)
def test_label_file_variants_parse_to_same_indices(load_labels, content):
    labels = load_labels(content)
    assert convert_to_lists(labels.interpretations) == {"index": [1, 0, 4]}
    assert labels.targets is None


@pytest.mark.parametrize(
    "content",
    [
        'image,label\na,Golden_Retriever\nb 2,"tench, Tinca tinca"\né,Cardigan\n',
        "a.png;golden-retriever\nb 2.png;tench, tinca tinca\né.jpg;CORGI\n",
        "a.png golden retriever\nb 2.png tinca tinca\né.jpg corgi\n",
        "golden retriever\ntench, Tinca tinca\ncorgi\n",
    ],
)
def test_class_names_match_after_normalisation(load_labels, content):
    assert convert_to_lists(load_labels(content).interpretations) == {"name": [1, 0, 4]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.png,1\nb 2.png,\n", "no label: 'cat/b 2.png', 'dog/é.jpg'"),
        ("a.png,1\nb 2.png,0\né.jpg,4\ncat/a.png,2\n", "a.png is listed twice, as '1' and as '2'"),
        ("a,crane\nb 2,corgi\né,corgi\n", "'crane' may be class 2 or 3.*--classes FILE"),
        ("a,CARDIGAN\nb 2,corgi\né,corgi\n", "may be class 4 or 5"),
        ("a,wolf\nb 2,corgi\né,corgi\n", "'wolf'.*--classes FILE"),
        ("a,1\nb 2,0.5\né,1\n", "'0.5'"),
        ('a,1\nb 2,"1,000"\né,1\n', "'1,000'"),
        ("a;1\nb 2;1.000\né;1\n", "'1.000' may or may not be thousands"),
        ("image,label\n,1\n,0\n,4\n", "no column names the images"),
        ("a,1\nb 2,0\ne,4\n", "no label: 'dog/é.jpg'.*without an image: 'e'"),
        ("a,1\nb 2,corgi\né,1\n", "mixed"),
        ("image,label\nx.png,1\ny.png,0\nz.png,4\n", "no column names the images"),
        ("image,width,kind\na,1,2\nb 2,0,2\né,4,2\n", "which column"),
        ("image,label,label\na,1,2\nb 2,0,2\né,4,2\n", "same heading"),
        ("image,label\na,1,5\nb 2,0\né,4\n", "more than 2 cells"),
        ("1\n0\n", "2 labels for 3 images"),
        ("image,label\n", "no labels"),
        ("", "no labels"),
        ("a.png,1\né.jpg,4".encode("cp1252"), "UTF-8"),
        ("a.png,1".encode("utf-16-le"), "UTF-8"),
        (7, "must contain"),
    ],
)
def test_ambiguous_or_invalid_label_file_raises_input_error(load_labels, content, cause):
    with pytest.raises(InputError, match=rf"labels\.\w+: .*{cause}"):
        load_labels(content)


def test_conflicting_json_keys_raise_input_error(load_labels):
    with pytest.raises(InputError, match="given twice"):
        load_labels('{"a": 1, "b 2": 0, "é": 4, "a": 2}', suffix=".json")


def test_oversized_label_file_raises_input_error(load_labels, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 5)
    with pytest.raises(InputError, match="limit"):
        load_labels("1\n0\n4\n")


def test_duplicate_file_name_requires_directory(load_labels):
    images = open_file_dataset(["cat/x.png", "dog/x.png"])
    assert convert_to_lists(load_labels("dog\\x,1\ncat\\x,0\n", images).interpretations) == {"index": [0, 1]}
    with pytest.raises(InputError, match="several images"):
        load_labels("x.png,1\nx.png,0\n", images)


def test_targets_raw_labels_and_unmatched_rows_are_reported(load_labels):
    labels = load_labels("ImageId,TargetClass,TrueLabel\na,corgi,01\nb 2,tench,-1\nlost,x,x\né,corgi,9000\n")
    assert convert_to_lists(labels.interpretations) == {"index": [1, -1, 9000]}
    assert labels.targets.tolist() == [4, 0, 4]
    assert labels.texts == ["01", "-1", "9000"]
    assert labels.notes == ["Labels without an image: 'lost'."]


def test_incomplete_targets_are_ignored_with_note(load_labels):
    labels = load_labels("image,label,target\na,1,2\nb 2,0,\né,4,2\n")
    assert labels.targets is None and "targets" in labels.notes[0]


def test_numeric_labels_resolve_as_names_and_indices(load_labels):
    labels = load_labels("label,target\n5,3\n3.0,5\n5,3\n", names=["3", "5"])
    assert list(convert_to_lists(labels.interpretations).items()) == [
        ("name", [1, 0, 1]),
        ("index", [5, 3, 5]),
    ]
    assert convert_to_lists(labels.target_interpretations) == {"name": [0, 1, 0], "index": [3, 5, 3]}
    assert convert_to_lists(load_labels([1, 0, 1], names=["0", "1"]).interpretations) == {"index": [1, 0, 1]}


def test_unnamed_classes_use_sort_order_only_if_all_are_present(load_labels):
    assert convert_to_lists(load_labels(["dog", "cat", "dog"], names=None, classes=2).interpretations) == {
        "name-order": [1, 0, 1]
    }
    for labels in (["dog", "cat", "dog"], ["dog", "cat", "Dog"], ["dog", "cat", "N/A"]):
        with pytest.raises(InputError, match="--classes"):
            load_labels(labels, names=None, classes=3)


def test_array_rows_match_by_index_column_or_row_order(load_labels):
    for content in ("index,label\n2,4\n0,1\n1,0\n", "label,fold\n1,2\n0,1\n4,0\n", "2 4\n0 1\n1 0\n"):
        assert convert_to_lists(load_labels(content, create_array_dataset(3)).interpretations) == {
            "index": [1, 0, 4]
        }


@pytest.mark.parametrize(
    "labels",
    [[1, 0, 4], [1.0, 0.0, 4.0], [[1], [0], [4]], [[1, 0, 4]], np.eye(5)[[1, 0, 4]], [b"1", b"0", b"4"]],
)
def test_label_array_variants_parse_to_same_indices(tmp_path, labels):
    np.save(tmp_path / "y.npy", labels)
    np.savez_compressed(tmp_path / "d.npz", images=np.zeros((3, 6, 8)), labels=labels, target=[2, 2, 3])
    for label_source in (labels, tmp_path / "y.npy"):
        assert convert_to_lists(
            read_labels(create_array_dataset(3), label_source, None, 5).interpretations
        ) == {"index": [1, 0, 4]}
    stored_labels = read_labels(open_images(tmp_path / "d.npz"), None, None, 5)
    assert (convert_to_lists(stored_labels.interpretations), stored_labels.targets.tolist()) == (
        {"index": [1, 0, 4]},
        [2, 2, 3],
    )


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([1, 0], "2 labels for 3"),
        (np.ones((3, 2)), "one-hot"),
        ([1, np.nan, 0], "nan"),
        ([1, None, 0], "no label"),
    ],
)
def test_invalid_label_arrays_raise_input_error(labels, cause):
    with pytest.raises(InputError, match=cause):
        read_labels(create_array_dataset(3), labels, None, 5)


def read_directory_labels(directories, names=None, classes=None):
    labels = read_labels(
        open_file_dataset([f"{directory}/x.png" for directory in directories]), None, names, classes
    )
    return labels and convert_to_lists(labels.interpretations)


def test_numeric_directories_resolve_by_number_and_sort_order():
    assert read_directory_labels(range(11), classes=11) == {
        "folder-number": list(range(11)),
        "folder-order": [0, 1, 3, 4, 5, 6, 7, 8, 9, 10, 2],
    }
    assert read_directory_labels(range(3), classes=3) == {"folder-number": [0, 1, 2]}
    assert read_directory_labels([0, 1, 10], classes=11) == {"folder-number": [0, 1, 10]}


def test_named_directories_resolve_by_name_and_sort_order():
    assert read_directory_labels(["cat", "dog"], ["Dog", "Cat"]) == {"name": [1, 0], "folder-order": [0, 1]}
    assert read_directory_labels(["train/dog", "test/cat", "test/dog/old"], classes=2) == {
        "folder-order": [1, 0, 1]
    }
    assert read_directory_labels(["train", "test"], classes=2) is None
    with pytest.raises(InputError, match=r"'cat', 'dog'.*--classes"):
        read_directory_labels(["cat", "dog"], classes=10)
    with pytest.raises(InputError, match=r"no label: 'x\.png'"):
        read_directory_labels(["cat", "dog", "."], classes=2)


def test_empty_directory_counts_in_sort_order(tmp_path):
    for name in ("ant", "bee", "cat"):
        (tmp_path / name).mkdir()
    (tmp_path / "ant/x.png").touch()
    (tmp_path / "cat/x.png").touch()
    assert convert_to_lists(read_labels(open_images(tmp_path), None, None, 3).interpretations) == {
        "folder-order": [0, 2]
    }


def test_synset_directories_resolve_to_imagenet_indices():
    synsets = ["n15075141", "n01440764", "n02012849_crane"]
    assert (
        read_directory_labels(synsets, classes=1000)
        == read_directory_labels(synsets, classes=1001)
        == {"synset": [999, 0, 134]}
    )
    assert read_directory_labels(synsets, classes=3) == {"folder-order": [2, 0, 1]}


def test_synset_indices_match_public_labels(shared_data):
    directory = shared_data / "imagenet-train"
    images = open_images(directory)
    synset_labels = read_labels(images, [name[-13:-4] for name in images.names], None, 1000)
    csv_labels = read_labels(images, directory / "labels.csv", None, 1000)
    assert (
        synset_labels.interpretations["synset"].tolist()
        == csv_labels.interpretations["index"].tolist()
        == list(range(1000))
    )


FILE_STEMS = st.text("abXé猫07 ,;'_-", min_size=1, max_size=8).map(lambda stem: f"i{stem}0")


@given(
    expected_rows=st.lists(
        st.tuples(FILE_STEMS, st.integers(0, 1000)), min_size=2, max_size=8, unique_by=lambda row: row[0]
    ),
    separator=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\ufeff", "Test set\n\n"]),
    header=st.sampled_from([None, ["image", "label"], ["FILE_NAME", " Class "]]),
    path=st.sampled_from(["{}.png", "{}", "D:\\my data\\{}.png", "./{}.PNG"]),
    number_format=st.sampled_from(["{}", "{}.0", " {} "]),
    step=st.sampled_from([1, -1]),
)
def test_any_csv_dialect_parses_to_same_labels(
    load_labels, expected_rows, separator, line_ending, quoting, preamble, header, path, number_format, step
):
    csv_rows = [[path.format(stem), number_format.format(label)] for stem, label in reversed(expected_rows)]
    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, lineterminator=line_ending, quoting=quoting)
    writer.writerows(row[::step] for row in [header or [], *csv_rows, ["", ""]])
    labels = load_labels(
        preamble + content.getvalue(),
        open_file_dataset([f"{stem}.png" for stem, _ in expected_rows]),
        classes=1001,  # every generated label is a valid index
    )
    assert convert_to_lists(labels.interpretations) == {"index": [label for _, label in expected_rows]}


TEXT_FRAGMENTS = ["a.png", "b 2", "é", "image", "label", "target", "1", "1e99", "corgi", *',;\t\n\n\n "[]{}:']


@given(
    st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=30).map("".join),
    st.sampled_from([".csv", ".json", ".npy"]),
)
def test_arbitrary_text_yields_one_label_per_image_or_input_error(load_labels, content, suffix):
    try:
        labels = load_labels(content, suffix=suffix)
    except InputError as error:
        assert f"labels{suffix}" in str(error)
    else:
        assert {len(indices) for indices in labels.interpretations.values()} == {3}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "\ufeffcat \r\nsea lion\r\n\r\n"),
        ("c.txt", "1: sea lion\n0: cat\n"),
        ("c.csv", 'id,name\n0,cat\n1,"sea\xa0lion"\n'),
        ("c.json", '["cat", "sea lion"]'),
        ("c.json", '{"1": "sea lion", "0": "cat"}'),
        ("c.json", '{"sea lion": 1, "cat": 0}'),
        ("c.json", '{"architectures": ["ViT"], "id2label": {"0": "cat", "1": "sea lion"}, "label2id": {}}'),
        ("c.json", '{"label2id": {"sea lion": "1", "cat": "0"}}'),
        ("c.json", '{"version": 2, "animals": ["cat", "sea lion"]}'),
        ("c.json", '{"splits": {}, "features": {"image": {}, "label": {"names": ["cat", "sea lion"]}}}'),
        ("c.json", '{"images": [], "categories": [{"id": 2, "name": "sea lion"}, {"id": 1, "name": "cat"}]}'),
        ("c.json", '[{"Name": "cat", "id": "a7"}, {"Name": "sea lion", "id": "a1"}]'),
        ("c.json", '[[1, "sea lion"], [0, "cat"]]'),
        ("c.txt", "{1: 'sea lion',\n 0: 'cat'}"),
        ("c.txt", "['cat', 'sea lion']"),
        ("c.csv", 'sep=;\nMy classes;\n"Name";"ID";"Note";\nsea lion;1,0;x;\n;;;\ncat;0,0;y;\n'),
        ("c.csv", "index,mid,display_name\n1,/m/a,cat\n2,/m/b,sea lion\n"),
        ("c.csv", "label,name\n1,sea lion\n0,cat\n"),
        ("c.csv", "class_name\ncat\nsea lion\n"),
        ("c.txt", "sea lion,1\ncat,0\n"),
        ("c.txt", "cat, sea lion,\n"),
        ("c.txt", "'cat';'sea lion'"),
        ("c.txt", 'cat "sea lion"'),
        ("c.yaml", "train: images\nnc: 2\nnames:\n  0: cat\n  1: sea lion\n"),
    ],
)
def test_class_name_file_variants_parse_to_same_names(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_class_names(tmp_path / name) == ("cat", "sea lion")


@pytest.mark.parametrize(
    "lines", [["label", "name", "cat"], ["tench, Tinca tinca", "label, tag"], ["10", "5"]]
)
def test_class_names_that_resemble_a_table_are_unchanged(tmp_path, lines):
    (tmp_path / "c.txt").write_text("\n".join(lines))
    assert read_class_names(tmp_path / "c.txt") == tuple(lines)
    (tmp_path / "c.csv").write_text("cat\nlabel\ndog\n")
    assert read_class_names(tmp_path / "c.csv") == ("cat", "label", "dog")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no list"), ('{"0": "a", "2": "b"}', "'1'"), ('["a", null]', "class 1"), ('["a",', "JSON")],
)
def test_invalid_class_name_file_raises_input_error(tmp_path, content, cause):
    (tmp_path / "c.txt").write_text(content)
    with pytest.raises(InputError, match=rf"c\.txt: .*{cause}"):
        read_class_names(tmp_path / "c.txt")
