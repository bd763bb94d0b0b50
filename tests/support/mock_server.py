"""A loopback Open Inference Protocol server (JSON only) with row counting and fault injection."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

_TYPES = {"f": "FP32", "i": "INT64", "U": "BYTES"}


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, predict, shape=(-1, 3, 8, 10), datatype="FP32", tls=None):
        """`predict` maps a batch to its scores, or to a dict of outputs by name."""
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}/v2/models/victim"
        self.predict, self.version, self.config = predict, "1", {}
        self.metadata = {"inputs": [{"name": "pixels", "datatype": datatype, "shape": shape}]}
        self.select_fault = lambda request_count, row_count: None
        """Returns a `Handler` method that replaces the normal response, or None."""
        self.batch_sizes, self.request_times, self.tokens, self.lock = [], [], [], threading.Lock()

    @property
    def row_count(self):
        return sum(self.batch_sizes)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Ignore the errors of a client that disconnects after a timeout."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_body(self, status, body, headers=(), length=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        self.send_body(200, self.server.config if self.path.endswith("/config") else self.server.metadata)

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        json_length = self.headers["Inference-Header-Content-Length"]
        self.document = json.loads(body[: int(json_length or len(body))])
        (tensor,) = self.document["inputs"]
        with server.lock:
            server.batch_sizes.append(tensor["shape"][0])
            server.request_times.append(time.monotonic())
            server.tokens.append(self.headers["Authorization"])
            fault_handler = server.select_fault(len(server.batch_sizes), tensor["shape"][0])
        if json_length and not fault_handler:
            return self.send_body(422, {"error": "JSON only"})
        outputs = {} if json_length else server.predict(np.float32(tensor["data"]).reshape(tensor["shape"]))
        self.outputs = outputs if isinstance(outputs, dict) else {"logits": outputs}
        return (fault_handler or Handler.send_outputs)(self)

    def encode_body(self):
        tensors = [
            {
                "name": name,
                "datatype": _TYPES[array.dtype.kind],
                "shape": array.shape,
                "data": array.ravel().tolist(),
            }
            for name, array in self.outputs.items()
        ]
        return json.dumps({"model_version": self.server.version, "outputs": tensors}).encode()

    def send_outputs(self):
        self.send_body(200, self.encode_body())

    def delay_response(self):
        time.sleep(3)

    def send_slowly(self):
        self.send_body(200, b"", length=1000)
        with suppress(OSError):
            for _ in range(1000):
                self.wfile.write(b" ")
                time.sleep(0.1)

    def send_truncated_body(self):
        self.send_body(200, self.encode_body()[:40], length=len(self.encode_body()))
        self.close_connection = True

    def drop_connection(self):
        self.close_connection = True

    def send_malformed_body(self):
        self.send_body(200, b"<html>\x1b[2J Please log in</html>")

    def send_wrong_class_count(self):
        self.outputs["logits"] = self.outputs["logits"][:, 1:]
        self.send_outputs()

    def send_wrong_row_count(self):
        self.outputs["logits"] = np.tile(self.outputs["logits"], (2, 1))
        self.send_outputs()

    def send_nan_scores(self):
        self.outputs["logits"][:] = np.nan
        self.send_outputs()


def create_error_responder(status_code, message="no", **headers):
    return lambda handler: handler.send_body(
        status_code, {"error": message}, {name.replace("_", "-"): value for name, value in headers.items()}
    )
