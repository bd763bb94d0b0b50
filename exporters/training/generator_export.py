"""Export of a trained encoder-decoder to one prior file, checked against torch before it is written."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fissure.engine.core.arrays import Shape
from fissure.engine.generator import Generator
from fissure.exporters.gradient import gradient_graph
from fissure.exporters.graph.agreement import (
    BATCH_SIZES,
    OUTPUT_TOLERANCE,
    create_probe_pixels,
    open_session,
    require_close,
    run_session,
)
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.graph.torch_graph import export_torch_graph
from fissure.models.generators import Autoencoder, TrembaGenerator

if TYPE_CHECKING:
    from fissure.models.flow import Flow


def export_generator(
    network: TrembaGenerator | Autoencoder | Flow,
    kind: str,
    output_path: Path,
    shape: Shape,
    provenance: dict[str, Any],
    targets: tuple[int, ...] = (),
    eps: float = 0.0,
) -> Generator:
    image_count = max(BATCH_SIZES)
    pixels = torch.from_numpy(create_probe_pixels(image_count, shape))
    target_inputs = (
        {"target": torch.tensor(targets)[torch.arange(image_count) % len(targets)]}
        if len(targets) > 1
        else {}
    )
    with torch.no_grad():
        latent = network.encoder(pixels, *target_inputs.values())
    decoder_inputs = {"latent": latent} | target_inputs
    gradient_bytes = None
    if isinstance(network, TrembaGenerator):
        graph = gradient_graph(network.decoder, list(decoder_inputs.values()), list(decoder_inputs))
        gradient_bytes = graph.SerializeToString()
    generator = Generator(
        kind,
        shape,
        latent_shape=tuple(latent.shape[1:]),
        targets=targets,
        eps=eps,
        provenance=provenance,
        encoder=_export_checked_graph(network.encoder, {"pixels": pixels} | target_inputs, "latent"),
        decoder=_export_checked_graph(network.decoder, decoder_inputs, "output"),
        decoder_gradient=gradient_bytes,
    )
    with wrap_errors(f"Cannot write {output_path}"):
        generator.save(output_path)
    return generator


def _export_checked_graph(module: nn.Module, inputs: dict[str, Tensor], output_name: str) -> bytes:
    graph: bytes = export_torch_graph(
        module, list(inputs.values()), list(inputs), [output_name]
    ).SerializeToString()
    session = open_session(graph)
    for batch_size in BATCH_SIZES:
        batch = [tensor[:batch_size] for tensor in inputs.values()]
        (actual,) = run_session(session, *(tensor.numpy() for tensor in batch))
        require_close(output_name, actual, module(*batch).detach().numpy(), OUTPUT_TOLERANCE)
    return graph
