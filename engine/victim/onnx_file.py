"""Adapter for a model in an ONNX file."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, get_first_line
from fissure.engine.core.preprocessing import PRESETS, UNIT, Preprocessing
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import Device
from fissure.engine.device.external_data import iterate_location_entries
from fissure.engine.device.network import Network
from fissure.engine.model_setup import MAX_SIDE, METADATA_KEY, Setup
from fissure.engine.victim.batch_norm import extract_first_batch_norm, measure_mismatch
from fissure.engine.victim.graph import PIXELS, make_batch_dynamic, wrap_input
from fissure.engine.victim.graph_inputs import BYTE_TYPES, DynamicSizeError, ImageInput, read_input
from fissure.engine.victim.graph_outputs import RAW_OUTPUT, SCORES, ScoreOutput, expose_scores
from fissure.engine.victim.model import Model, Runner, infer_shape_from_images
from fissure.engine.victim.model_config import find_unsupported_setting, load_configured_setup
from fissure.engine.victim.model_outputs import ModelOutputs

MAX_BYTES = 2**31  # protobuf's own limit; larger models store their weights in external files


class GraphRunner(Runner):
    network: Network

    def __init__(self, network: Network, output: ScoreOutput) -> None:
        self.network, self._decision = network, output.decision
        self._index_by_name = {name: index for index, name in enumerate(output.class_names or ())}

    def __call__(self, images: Floats) -> ModelOutputs:
        raw, scores, *labels = self.network.run(
            {PIXELS: images}, [RAW_OUTPUT, SCORES, *filter(None, [self._decision])]
        )
        indices = [self._index_by_name.get(str(label), np.nan) for array in labels for label in array.ravel()]
        return ModelOutputs(raw, scores, np.array(indices, np.float32).reshape(len(images), len(labels)))


@dataclass(kw_only=True)
class OnnxFile(Model):
    proto: onnx.ModelProto
    path: Path
    weights_directory: Path
    output: ScoreOutput

    def create_runner(self, preprocessing: Preprocessing, device: Device, dynamic_batch: bool) -> Runner:
        with wrap_graph_errors(self.path):
            wrapped_model = wrap_input(self.proto, preprocessing, self.setup.layout, self.shape[1:])
            if dynamic_batch:
                make_batch_dynamic(wrapped_model)
        return GraphRunner(
            Network(wrapped_model.SerializeToString(), device, self.weights_directory), self.output
        )

    def measure_batch_norm_mismatch(
        self, presets: Iterable[Preprocessing], images: Floats
    ) -> dict[Preprocessing, float]:
        subgraph = extract_first_batch_norm(self.proto)
        if subgraph is None:
            return {}
        wrapped_model = wrap_input(subgraph, UNIT, self.setup.layout, self.shape[1:])
        network = Network(wrapped_model.SerializeToString(), Device(), self.weights_directory)
        batch_size = self.fixed_batch or 1
        return {
            preprocessing: measure_mismatch(network, preprocessing.apply(images), batch_size)
            for preprocessing in presets
        }


@contextmanager
def wrap_graph_errors(path: Path) -> Iterator[None]:
    """Convert graph-parsing errors to InputError: ONNX has no checksum to detect corruption earlier."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"Out of memory while reading {path}.") from error
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {get_first_line(error)}.") from error


def open_onnx(path: Path, flags: Setup, images: ImageDataset | None) -> OnnxFile:
    with wrap_graph_errors(path):
        return _create_model(path, flags, images)


def _create_model(path: Path, flags: Setup, images: ImageDataset | None) -> OnnxFile:
    proto, digest = load_onnx(path)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    configured_setup, source = load_configured_setup(path, metadata)
    is_exported = METADATA_KEY in metadata and configured_setup.preprocessing == UNIT
    if is_exported and flags.preprocessing not in (None, UNIT):
        raise InputError(f"{path.name} already includes its preprocessing. Omit {flags.preprocessing.flags}.")
    setup = flags.merge_defaults(configured_setup)
    image_input, is_size_inferred, preprocessing, source = resolve_input(
        proto, setup, "flags" if flags.preprocessing else source, images
    )
    output = expose_scores(proto.graph, setup.output, expose_logits=flags.output_kind is None)
    weight_types = {tensor.data_type for tensor in proto.graph.initializer} | {image_input.element_type}
    return OnnxFile(
        name=path.name,
        sha256=digest,
        setup=replace(setup, class_names=setup.class_names or output.class_names),
        shape=image_input.shape,
        preprocessing=preprocessing,
        preprocessing_source=source,
        includes_preprocessing=is_exported,
        is_size_inferred=is_size_inferred,
        has_integer_input=image_input.element_type in BYTE_TYPES,
        has_integer_output=output.is_integer,
        has_quantised_output=output.quantised,
        is_half_precision=onnx.TensorProto.FLOAT16 in weight_types,
        final_activation=output.final_activation,
        ends_in_features=output.ends_in_features,
        unsupported_setting=find_unsupported_setting(path, metadata, setup),
        fixed_batch=image_input.batch,
        # Dynamic quantisation computes one scale for the entire batch.
        has_batch_dependence=any(node.op_type.startswith("DynamicQuantize") for node in proto.graph.node),
        properties={"input": image_input.describe(), "output": output.name},
        proto=proto,
        output=output,
        path=path.absolute(),
        weights_directory=find_weights_directory(path),
    )


def resolve_input(
    proto: onnx.ModelProto, setup: Setup, source: str | None, images: ImageDataset | None
) -> tuple[ImageInput, bool, Preprocessing | None, str]:
    """Return the image input, whether its size is inferred, the preprocessing, and its source."""
    try:
        image_input, is_size_inferred = read_input(proto, setup.layout, setup.size), False
    except DynamicSizeError as error:
        image_input, is_size_inferred = (
            read_input(proto, setup.layout, infer_shape_from_images(images, error)[1:]),
            True,
        )
    if max(image_input.shape) > MAX_SIDE or (image_input.batch or 1) * math.prod(image_input.shape) > 2**30:
        raise InputError(
            f"The model's input, of shape {image_input.shape} and batch size {image_input.batch or 1}, "
            f"exceeds the limit of {MAX_SIDE} pixels per side or 2³⁰ values per batch."
        )
    if setup.preprocessing is None and image_input.element_type in BYTE_TYPES:
        return (
            image_input,
            is_size_inferred,
            replace(PRESETS["byte"], bgr=setup.channels == "bgr"),
            "the input's type",
        )
    return image_input, is_size_inferred, setup.preprocessing, source or "nothing"


def list_external_files(proto: onnx.ModelProto) -> list[str]:
    return sorted({entry.value for entry in iterate_location_entries(proto)})


def load_onnx(path: Path) -> tuple[onnx.ModelProto, str]:
    """Return the model without its external weights, and a SHA-256 digest that includes them.

    The model's external locations are relative to `find_weights_directory(path)`, and contain no symlink.
    """
    proto, content = _parse_onnx(path)
    digest = hashlib.sha256(content)
    directory, files = _resolve_external_files(path, proto)
    for weights_path in files.values():
        with weights_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for entry in iterate_location_entries(proto) if files else ():
        entry.value = files[entry.value].relative_to(directory).as_posix()
    return proto, digest.hexdigest()


def find_weights_directory(path: Path) -> Path:
    return (
        _resolve_external_files(path, _parse_onnx(path)[0])[0] if path.is_symlink() else path.resolve().parent
    )


def _parse_onnx(path: Path) -> tuple[onnx.ModelProto, bytes]:
    if not path.is_file():
        raise InputError(f"There is no model file at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} exceeds 2 GB, the size limit of an ONNX file.")
    proto = onnx.ModelProto()
    with wrap_graph_errors(path), suppress(DecodeError):
        proto = onnx.load_model_from_string(content := path.read_bytes())
    if not proto.graph.output:
        raise InputError(
            f"{path} is not an ONNX model, or is truncated. "
            "`fissure export` converts models from other frameworks."
        )
    return proto, content


def _resolve_external_files(path: Path, proto: onnx.ModelProto) -> tuple[Path, dict[str, Path]]:
    """Return a directory that contains all external files, and each location's resolved path.

    In a content-addressed cache, such as Hugging Face's, the model and its weights are sibling symlinks.
    """
    model_directory, files = path.resolve().parent, {}
    for location in list_external_files(proto):
        is_cached = path.is_symlink() and not (model_directory / location).is_file()
        weights_path = (path.parent if is_cached else model_directory) / location
        if not weights_path.is_file():
            raise InputError(f"{path.name} references the external data file {location}, which is missing.")
        files[location] = weights_path.resolve()
        is_inside = (
            weights_path.parent.resolve().is_relative_to(path.parent.resolve())
            if is_cached
            else files[location].is_relative_to(model_directory)
        )
        if not is_inside:
            raise InputError(
                f"{path.name} stores its weights in {location}, which resolves to a file outside its "
                "directory. onnxruntime rejects that: copy the weights into the model's directory."
            )
    return Path(os.path.commonpath([model_directory, *files.values()])), files
