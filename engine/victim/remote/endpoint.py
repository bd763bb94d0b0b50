"""Remote inference, with negotiation of the tensor encoding and the batch size."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fissure.engine.core.errors import InputError, ServerError
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary
from fissure.engine.victim.remote import tensors
from fissure.engine.victim.remote.client import Client, RequestError
from fissure.engine.victim.remote.outputs import Outputs, select_outputs


def fetch_metadata(client: Client, suffix: str = "") -> dict[str, Any]:
    """Fetch the model's metadata. Return {} on any permanent error: the status code varies by server."""
    try:
        return client.request(
            suffix, lambda body, _: {**json.loads(body)}, lambda error: not error.is_temporary
        )
    except RequestError as error:
        if error.is_access_denied and not suffix:
            raise InputError(client.format_access_error(error)) from None
        return {}


def _list_missing_outputs(outputs: Outputs, output_name: str | None) -> list[str]:
    """The outputs to request by name. MLServer's tabular runtimes return only `predict` by default."""
    if output_name is None:
        return ["predict_proba"] if list(outputs) == ["predict"] else []
    return [] if output_name in outputs else [name for name in output_name.split(",") if name not in outputs]


class Endpoint:
    """A model's thread-safe inference endpoint."""

    def __init__(
        self,
        client: Client,
        name: str,
        datatype: str,
        probe_input: NDArray[Any],
        row_count: int,
        output_name: str | None,
    ) -> None:
        """Send `probe_input`, a batch of `row_count` images, to detect the encoding and the outputs."""
        self.client, self._input = client, (name, datatype)
        self._max_accepted_rows = row_count
        max_batch_size = fetch_metadata(client, "/config").get("max_batch_size")  # a Triton-only endpoint
        row_limits = [
            max_batch_size if isinstance(max_batch_size, int) and max_batch_size > 0 else math.inf,
            client.client_config.max_rate,
        ]
        self.max_rows = int(max(min(*row_limits, 2**16), 1))
        client.query_counter.add("preflight", row_count)
        for self.binary in (True, False):
            try:
                outputs, self.version = self._post_inference(
                    probe_input, row_count, (), tensors.decode_response, lambda error: not error.is_temporary
                )
                break
            except RequestError as error:
                message = error.message
        else:
            raise InputError(
                f"{client.url} {message}. It was sent {name}, as {datatype} {list(probe_input.shape)}. "
                f"Check the model's name in the URL, and --input.{client.version_hint}"
            )
        if missing_names := _list_missing_outputs(outputs, output_name):
            outputs |= self._request_outputs(probe_input, row_count, missing_names) or {}
        self.output_selection = select_outputs(outputs, row_count, output_name)

    def accepts_input(self, values: NDArray[Any], row_count: int) -> bool:
        return self._request_outputs(values, row_count, self.output_selection.names) is not None

    def _request_outputs(
        self, values: NDArray[Any], row_count: int, names: Sequence[str]
    ) -> dict[str, NDArray[Any]] | None:
        """Return None if the server rejects the request."""
        try:
            outputs, _ = self._post_inference(
                values, row_count, names, tensors.decode_response, lambda error: not error.is_temporary
            )
        except RequestError:
            return None
        self.client.query_counter.add("preflight", row_count)
        return outputs

    def predict(
        self, values: NDArray[Any], row_count: int, can_split: bool, vocabulary: Vocabulary
    ) -> ModelOutputs:
        if not can_split:
            return self._predict_batch(values, row_count, vocabulary, lambda error: False)
        batch_outputs: list[ModelOutputs] = []
        completed_rows = 0
        while completed_rows < row_count:
            batch_size = min(row_count - completed_rows, self.max_rows)
            try:
                batch_outputs.append(
                    self._predict_batch(
                        values[completed_rows : completed_rows + batch_size],
                        batch_size,
                        vocabulary,
                        self._create_oversize_predicate(batch_size),
                    )
                )
                completed_rows, self._max_accepted_rows = (
                    completed_rows + batch_size,
                    max(self._max_accepted_rows, batch_size),
                )
            except RequestError:
                self.max_rows = min(self.max_rows, batch_size // 2)
            except ServerError:
                self.client.query_counter.add("retried", completed_rows)
                raise
        return ModelOutputs.concatenate(batch_outputs)

    def _create_oversize_predicate(self, row_count: int) -> Callable[[RequestError], bool]:
        """Servers reject an oversized batch with various status codes, or close the connection."""
        return lambda error: (
            row_count > 1
            and (
                error.status == 413
                or (row_count > self._max_accepted_rows and (error.is_timeout or not error.is_temporary))
            )
        )

    def _predict_batch(
        self,
        values: NDArray[Any],
        row_count: int,
        vocabulary: Vocabulary,
        is_final: Callable[[RequestError], bool],
    ) -> ModelOutputs:
        def parse_response(body: bytes, headers: Mapping[str, str]) -> tuple[ModelOutputs, str | None]:
            outputs: Outputs
            outputs, version = tensors.decode_response(body, headers)
            return self.output_selection(outputs, row_count, vocabulary), version

        model_outputs, version = self._post_inference(
            values, row_count, self.output_selection.names, parse_response, is_final
        )
        if version != self.version:
            self.client.query_counter.add("retried", row_count)
            raise self.client.throttle.shutdown(
                f"The server switched from version {self.version!r} of the model to {version!r}. "
                "Pin the version on the server or, if it supports that, as /v2/models/NAME/versions/VERSION."
            )
        return model_outputs

    def _post_inference[Parsed](
        self,
        values: NDArray[Any],
        row_count: int,
        output_names: Sequence[str],
        parse_response: Callable[[bytes, Mapping[str, str]], Parsed],
        is_final: Callable[[RequestError], bool],
    ) -> Parsed:
        body, headers = tensors.encode_request(*self._input, values, output_names, self.binary)
        return self.client.request("/infer", parse_response, is_final, body, headers, row_count)
