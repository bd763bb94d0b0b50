"""Tests that archives, Parquet files, and torch and Hugging Face datasets load the same as a directory."""

import io
import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image
from victims import LinearVictim

from fissure.engine import InputError, evaluate, verify
from fissure.engine.core.errors import UnreadableImageError
from fissure.engine.data import file_readers, python_datasets
from fissure.engine.data.images import open_images
from fissure.engine.data.labels import read_class_names, read_labels
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.data.splits import open_evaluation_images

CLASS_NAMES = ["ant", "bee", "cat"]
LABELS = [0, 0, 1, 1, 2, 2]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 12, 3), np.uint8)
RESIZE_CONFIG = ResizeConfig((3, 6, 8))


@pytest.fixture
def directory(tmp_path):
    for index, label in enumerate(LABELS):
        (tmp_path / "set/test" / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(tmp_path / "set/test" / CLASS_NAMES[label] / f"{index}.png")
    shutil.copytree(tmp_path / "set/test/ant", tmp_path / "set/train/ant")
    return tmp_path / "set"


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets", reason="the data extra is not installed")


@pytest.fixture
def dataset_dict(datasets):
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=CLASS_NAMES)})

    def create_split(indices):
        images, labels = [Image.fromarray(PIXELS[i]) for i in indices], [LABELS[i] for i in indices]
        return datasets.Dataset.from_dict({"img": images, "kind": labels}, features)

    return datasets.DatasetDict(train=create_split([5]), test=create_split(range(6)))


def assert_has_rows(source, indices=range(6), class_names=None, **options):
    images, reference_images = open_evaluation_images(source, **options), open_images(PIXELS)
    assert len(images) == len(indices) and images.get_native_shape() == (3, 10, 12)
    for row_index, index in enumerate(indices):
        assert np.allclose(
            images.load(row_index, RESIZE_CONFIG),
            reference_images.load(index, RESIZE_CONFIG),
            atol=1.01 / 255,
        )
    labels = next(iter(read_labels(images, None, class_names, 3).interpretations.values()))
    assert labels.tolist() == [
        (class_names or CLASS_NAMES).index(CLASS_NAMES[LABELS[index]]) for index in indices
    ]
    return images


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_archive_has_names_and_digests_of_its_directory(directory, tmp_path, archive_format):
    (directory / "test/ant/._0.png").write_text("resource fork")
    (directory / "README").write_text("bee,ant")
    (directory / "test/cat/5.png").rename(directory / "test/cat/5")
    path = shutil.make_archive(tmp_path / "archive", archive_format, directory)
    images, expected_images = assert_has_rows(path), open_evaluation_images(directory)
    assert images.names == expected_images.names and "README" in images.notes[0]
    assert list(map(images.get_digest, range(6))) == list(map(expected_images.get_digest, range(6)))
    assert len(open_evaluation_images(path, "train")) == 2
    assert read_class_names(f"{path}/README") == ("bee", "ant")
    with pytest.raises(InputError, match=r"contains no file 'test/labels\.csv'"):
        read_labels(images, f"{path}/test/labels.csv", None, 3)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_raises_input_error(directory, tmp_path, archive_format):
    path = tmp_path / shutil.make_archive(tmp_path / "archive", archive_format, directory)
    content = path.read_bytes()
    for truncated_size in (1536, len(content) // 2, *[len(content) - 4] * (archive_format != "tar")):
        path.write_bytes(content[:truncated_size])
        with pytest.raises(InputError, match="corrupt or truncated"):
            open_images(path)


def test_archive_size_limits_and_checksums_apply(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(file_readers, "MAX_DECOMPRESSED_TAR_BYTES", 4000)
    with pytest.raises(InputError, match=r"exceeds the limit.*Decompress it"):
        open_images(shutil.make_archive(tmp_path / "archive", "gztar", directory))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", b"original")
        archive.writestr("b.png", bytes(101))
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"original", b"modified"))
    monkeypatch.setattr(file_readers, "MAX_FILE_BYTES", 100)
    for index, expected_message in enumerate(("corrupt", "exceeds the limit")):
        with pytest.raises(UnreadableImageError, match=expected_message):
            open_images(tmp_path / "a.zip").fetch(index)


def test_zip_with_corrupt_entry_list_raises_input_error(directory, tmp_path):
    path = tmp_path / shutil.make_archive(tmp_path / "archive", "zip", directory)
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02", content.rindex(b"bee/")) + 33] = 255  # the comment length
    path.write_bytes(content)
    with pytest.raises(InputError, match="entries and lists"):
        open_images(path)


def test_tar_symlinks_and_parent_paths_are_skipped(directory, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(directory / "test/ant/0.png", "0.png")
        archive.add(directory / "test/ant/1.png", "../1.png")
        (tmp_path / "link.png").symlink_to(directory / "test/ant/0.png")
        archive.add(tmp_path / "link.png", "link.png")
    images = open_images(tmp_path / "a.tar")
    assert images.names == ["0.png"] and "'../1.png', 'link.png'" in images.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npz", b"<!DOCTYPE html><html>", "web page"),
        ("a.zip", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("batch.bin", bytes(range(256)) * 9, r"Convert it to an \.npz"),
        ("batch.bin", bytes(3073), r"Convert it to an \.npz"),
    ],
)
def test_unsupported_file_raises_input_error_with_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        open_images(tmp_path / name)


def test_hugging_face_dataset_in_memory_on_disk_and_as_parquet(dataset_dict, tmp_path):
    dataset_dict.save_to_disk(tmp_path / "saved")
    (tmp_path / "hub/data").mkdir(parents=True)
    dataset_dict["train"].to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    for index in range(2):
        shard = dataset_dict["test"].shard(2, index, contiguous=True)
        shard.to_parquet(tmp_path / f"hub/data/test-0000{index}-of-00002.parquet", batch_size=2)
    test_split = dataset_dict["test"]
    for source in (
        dataset_dict,
        test_split,
        test_split.to_iterable_dataset(),
        tmp_path / "saved",
        tmp_path / "hub",
    ):
        assert_has_rows(source, class_names=CLASS_NAMES[::-1])
    for source in (dataset_dict, tmp_path / "hub"):
        assert_has_rows(source, [5], split="train")
    assert_has_rows(test_split.select([4, 1]).with_format("numpy"), [4, 1])
    assert_has_rows(tmp_path / "hub/data/test-00001-of-00002.parquet", [3, 4, 5])


def test_parquet_label_column_is_requested_if_ambiguous(tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Image.fromarray(PIXELS[0]).save(file := io.BytesIO(), "PNG")
    table = pyarrow.table({"jpeg": [file.getvalue(), None], "fine": [2, 1], "coarse": [0, 0]})
    parquet.write_table(table, tmp_path / "a.parquet")
    images = open_images(tmp_path / "a.parquet")
    assert read_labels(images, None, None, 3, column="fine").interpretations["index"].tolist() == [2, 1]
    with pytest.raises(InputError, match=r"'fine', 'coarse'.*--label-column"):
        read_labels(images, None, None, 3)
    with pytest.raises(UnreadableImageError, match="no image bytes"):
        images.fetch(1)
    parquet.write_table(pyarrow.table({"row": [1, 0], "label": [0, 2]}), tmp_path / "labels.parquet")
    assert read_labels(images, tmp_path / "labels.parquet", None, 3).texts == ["2", "0"]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r'needs pyarrow.*pip install ".\[data\]"'):
        open_images(tmp_path / "a.parquet")


def test_torch_datasets_and_loaders(directory):
    torchvision = pytest.importorskip("torchvision")
    import torch
    from torch.utils import data

    def open_directory(**options):
        return torchvision.datasets.ImageFolder(directory / "test", **options)

    class StreamingDataset(data.IterableDataset):
        def __iter__(self):
            return iter(tensors[index] for index in range(6))

    tensors = open_directory(transform=torchvision.transforms.ToTensor())
    for source in (open_directory(), tensors, data.DataLoader(tensors, 4, shuffle=True, drop_last=True)):
        assert_has_rows(source, class_names=CLASS_NAMES[::-1])
    assert_has_rows(data.Subset(data.Subset(tensors, [5, 3, 0]), [2, 0]), [0, 5], CLASS_NAMES[::-1])
    assert_has_rows(data.DataLoader(tensors, 2, sampler=data.SubsetRandomSampler([4, 1])), [1, 4])
    assert_has_rows(data.TensorDataset(torch.from_numpy(PIXELS), torch.tensor(LABELS)))
    assert_has_rows(data.DataLoader(StreamingDataset(), 4))
    assert_has_rows(data.DataLoader(tensors, 4, collate_fn=lambda items: data.default_collate(items)))
    reversed_labels = open_images(open_directory(target_transform=lambda label: 2 - label))
    assert reversed_labels.get_stored_labels().labels.tolist() == LABELS[::-1]
    with pytest.raises(InputError, match="Remove the random transforms"):
        open_images(open_directory(transform=torchvision.transforms.RandomHorizontalFlip()))
    with pytest.raises(InputError, match="already normalised"):
        open_images(open_directory(transform=lambda image: torchvision.transforms.ToTensor()(image) * 2 - 1))


def test_stream_over_size_limit_raises_input_error(monkeypatch):
    monkeypatch.setattr(python_datasets, "MAX_STREAMED_BYTES", 1000)
    with pytest.raises(InputError, match="islice"):
        open_images(zip(PIXELS, LABELS, strict=True))


def test_runs_on_records_and_archive_equal_run_on_array(tmp_path):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(8)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index, image in enumerate(images):
            with archive.open(f"{index}.png", "w") as file:
                Image.fromarray(image).save(file, "PNG")
    records = [(Image.fromarray(image), label) for image, label in zip(images, labels, strict=True)]
    expected_results = [result[1:5] for result in evaluate(victim, images, labels=labels, budget=50).results]
    for name, source, options in (("a", records, {}), ("b", tmp_path / "a.zip", {"labels": labels})):
        run = evaluate(victim, source, budget=50, out=tmp_path / name, **options)
        assert [result[1:5] for result in run.results] == expected_results
        assert verify(run, victim, source).passed
