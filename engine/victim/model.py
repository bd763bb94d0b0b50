"""The model interface shared by ONNX files, callables and remote servers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import Device, count_cores
from fissure.engine.device.network import Network
from fissure.engine.model_setup import Setup
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary

_SHAPE_SAMPLE_SIZE = 16
_MAX_INFERRED_SIDE = 1024


class Runner(ABC):
    """Runs preprocessing and inference on NCHW pixels in [0, 1]."""

    network: Network | None = None
    """The onnxruntime graph, if the runner supports buffer binding."""
    is_remote: ClassVar[bool] = False
    """True if inference is an HTTP request: calls are I/O-bound and rows count towards `max_queries`."""

    @abstractmethod
    def __call__(self, images: Floats) -> ModelOutputs: ...

    @property
    def max_rows(self) -> int | None:
        """The maximum batch size, if it is known without measurement."""
        return None


@dataclass(kw_only=True)
class Model(ABC):
    name: str
    sha256: str | None
    """Hash of the model's files. If None, the model is identified by its outputs."""
    version: str | None = None
    """The model name and version reported by the server."""
    setup: Setup
    shape: Shape
    preprocessing: Preprocessing | None
    """None if no flag, metadata or config file specifies it."""
    preprocessing_source: str
    includes_preprocessing: bool = False
    """True if the model includes its preprocessing, so the preflight does not test other presets."""
    is_size_inferred: bool = False
    has_integer_input: bool = False
    has_integer_output: bool = False
    has_quantised_output: bool = False
    is_half_precision: bool = False
    final_activation: str | None = None
    ends_in_features: bool = False
    """True if the graph ends in a pooling, normalisation or activation layer."""
    unsupported_setting: str | None = None
    """Description of a config setting that fissure cannot reproduce."""
    fixed_batch: int | None = None
    has_batch_dependence: bool = False
    thread_count: int = field(default_factory=count_cores)
    """The maximum number of concurrent calls."""
    vocabulary: Vocabulary = field(default_factory=lambda: Vocabulary(None))
    properties: dict[str, str] = field(default_factory=dict)

    def cancel(self) -> None:  # noqa: B027
        """Abort the pending calls of all the model's runners."""

    @property
    def tolerance(self) -> float:
        """The relative difference between scores that is attributed to rounding."""
        return 4e-3 if self.is_half_precision else 1e-4

    @property
    def open_set(self) -> Callable[[str], int] | None:
        """The name-to-index function, if the model outputs names and no `class_names` are set."""
        return self.vocabulary.get_index if self.vocabulary.has_names and not self.setup.class_names else None

    def probe_server(self) -> bool | None:
        """Return whether the server accepts an input of `shape`, or None for a local model.

        Rejections are not retried.
        """
        return None

    def measure_batch_norm_mismatch(
        self, presets: Iterable[Preprocessing], images: Floats
    ) -> dict[Preprocessing, float]:
        """Return `measure_mismatch` for each of `presets`. Empty if there are no running statistics."""
        return {}

    @abstractmethod
    def create_runner(self, preprocessing: Preprocessing, device: Device, dynamic_batch: bool) -> Runner:
        """Create a runner. With `dynamic_batch`, try to make a fixed batch size dynamic."""


def infer_shape_from_images(images: ImageDataset | None, error: InputError) -> Shape:
    """Return the common shape of a sample of `images`. Raise `error` if sizes differ or are too large."""
    if images is None:
        raise error
    shapes = {
        images.get_native_shape(start)
        for start in range(0, len(images), -(-len(images) // _SHAPE_SAMPLE_SIZE))
    }
    if len({shape[1:] for shape in shapes}) != 1 or max(max(shapes)) > _MAX_INFERRED_SIDE:
        raise error
    return max(shapes)
