"""MODEL TOP_K PORT PORT PORT: serve on loopback with MLServer, in JSON and without metadata."""

import asyncio
import sys

from graph import Graph
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse, ResponseOutput

path, (top_k, http_port, grpc_port, metrics_port) = sys.argv[1], map(int, sys.argv[2:])
graph = Graph(path, top_k)


def encode_output(name, values):
    if values.dtype != object:
        return NumpyCodec.encode_output(name, values)
    return ResponseOutput(name=name, shape=values.shape, datatype="BYTES", data=list(values.flat))


class Model(MLModel):
    async def predict(self, payload):
        outputs = graph(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(
            model_name=self.name, outputs=[encode_output(*pair) for pair in outputs.items()]
        )


async def run_server():
    ports = {"http_port": http_port, "grpc_port": grpc_port, "metrics_port": metrics_port}
    server = MLServer(Settings(host="127.0.0.1", parallel_workers=0, debug=False, **ports))
    await server.start([ModelSettings(name="victim", implementation=Model)])


if __name__ == "__main__":
    asyncio.run(run_server())
