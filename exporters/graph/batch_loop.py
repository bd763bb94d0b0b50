"""Dynamic batching for a fixed-batch graph: pad the input, and scan over fixed-size groups."""

from onnx import ModelProto, compose, helper, parser

from fissure.engine.victim.graph_inputs import get_declared_dims

_SCAN_GRAPH_TEMPLATE = """
main (float[N, {image}] pixels) => (float[N, {columns}] {output}) {{
    batch = Constant<value_ints = [{batch}]>()
    zero = Constant<value_ints = [0]>()
    after_last_image = Constant<value_ints = [0, 0, 0, 0, 1, 0, 0, 0]>()
    group_shape = Constant<value_ints = [-1, {batch}, {image}]>()
    count = Shape<end = 1>(pixels)
    negative = Neg(count)
    missing = Mod(negative, batch)
    pads = Mul(after_last_image, missing)
    padded = Pad(pixels, pads)
    groups = Reshape(padded, group_shape)
    group_outputs = Scan<num_scan_inputs = 1>(groups)
    rows = Flatten<axis = 2>(group_outputs)
    {output} = Slice(rows, zero, count)
}}
"""


def loop_over_batches(model: ModelProto, batch_size: int) -> ModelProto:
    """Wrap `model`, which maps [batch_size, C, H, W] to [batch_size, classes], in a Scan loop."""
    (pixels,), (output,) = model.graph.input, model.graph.output
    image_dims, output_dims = (
        ", ".join(map(str, (get_declared_dims(port) or ())[1:])) for port in (pixels, output)
    )
    graph = parser.parse_graph(
        _SCAN_GRAPH_TEMPLATE.format(
            image=image_dims, columns=output_dims, batch=batch_size, output=output.name
        )
    )
    body = compose.add_prefix_graph(model.graph, "group/")
    # The size check and the external-data export read only top-level initializers.
    graph.initializer.extend(body.initializer)
    del body.initializer[:]
    scan_node = next(node for node in graph.node if node.op_type == "Scan")
    scan_node.attribute.append(helper.make_attribute("body", body))
    return helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
