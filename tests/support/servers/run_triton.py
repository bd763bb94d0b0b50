"""MODEL TOP_K PORT PORT PORT: serve on loopback, with binary tensors and batches of up to 64."""

import sys

import numpy as np
from graph import Graph
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

path, (top_k, http_port, grpc_port, metrics_port) = sys.argv[1], map(int, sys.argv[2:])
graph = Graph(path, top_k)
outputs = [Tensor((graph.class_count,), graph.output_dtype, "logits")]
if top_k:
    outputs = [Tensor((top_k,), bytes, "labels"), Tensor((top_k,), np.float32, "scores")]
addresses = dict.fromkeys(("http_address", "grpc_address", "metrics_address"), "127.0.0.1")
config = TritonConfig(
    http_port=http_port, grpc_port=grpc_port, metrics_port=metrics_port, exit_timeout_secs=0, **addresses
)

with Triton(config=config) as triton:
    inputs = [Tensor(tuple(graph.input.shape[1:]), np.float32, "pixels")]
    triton.bind(
        "victim", batch(lambda pixels: graph(pixels)), inputs, outputs, config=ModelConfig(max_batch_size=64)
    )
    triton.serve()
