import onnx
import pytest
from victims import get_outcomes

from fissure.engine import InputError, inspect, verify
from fissure.engine.cluster.messages import FileBundle
from fissure.engine.device.cpu import Device
from fissure.engine.device.network import Network


def save_external_model(victim, path):
    path.parent.mkdir(parents=True)
    onnx.save(victim.build_graph(), path, save_as_external_data=True, location="w.bin", size_threshold=100)
    return path


def replace_with_symlink(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(path.rename(target).relative_to(path.parent, walk_up=True))


@pytest.mark.parametrize("weights_blob", ["models--a--b/blobs/f00d", "blobs/f0/f00d"])
def test_weights_in_hub_cache_are_loaded_and_hashed(small_run, tmp_path, weights_blob):
    small_run.model = save_external_model(small_run.victim, tmp_path / "models--a--b/snapshots/1/onnx/m.onnx")
    expected_run = small_run.run(out=None)
    replace_with_symlink(small_run.model, tmp_path / "models--a--b/blobs/c0de")
    replace_with_symlink(small_run.model.with_name("w.bin"), tmp_path / weights_blob)
    run = small_run.run()
    assert get_outcomes(run) == get_outcomes(expected_run) and verify(run).passed
    assert run.summary["settings"]["model_sha256"] == expected_run.summary["settings"]["model_sha256"]
    unpacked_path = FileBundle.from_onnx_file(small_run.model).unpack(tmp_path / "actor")
    assert (
        inspect(unpacked_path, small_run.data, preprocess="unit").facts["sample accuracy"].startswith("100%")
    )


def test_symlink_to_model_uses_weights_next_to_its_target(small_run, tmp_path):
    (link := tmp_path / "current.onnx").symlink_to(
        save_external_model(small_run.victim, tmp_path / "2/m.onnx")
    )
    assert inspect(link, small_run.data, preprocess="unit").facts["sample accuracy"].startswith("100%")


@pytest.mark.parametrize("is_symlink", [False, True])
def test_location_outside_model_directory_is_rejected(small_run, tmp_path, is_symlink):
    path = save_external_model(small_run.victim, tmp_path / "model/m.onnx")
    path.with_name("w.bin").rename(tmp_path / "wb")
    path.write_bytes(path.read_bytes().replace(b"w.bin", b"../wb"))
    if is_symlink:
        replace_with_symlink(path, tmp_path / "cache/blobs/c0de")
    with pytest.raises(InputError, match="outside its directory"):
        inspect(path)


def test_has_external_weights_ignores_metadata_with_location_key(small_run, tmp_path):
    graph = small_run.victim.build_graph()
    graph.metadata_props.add(key="location", value="factory 3")
    assert not Network(graph.SerializeToString(), Device()).has_external_weights
    path = save_external_model(small_run.victim, tmp_path / "model/m.onnx")
    assert Network(path.read_bytes(), Device()).has_external_weights
