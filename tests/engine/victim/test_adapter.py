"""Every ONNX export variant gives the reference model's results, or raises an InputError."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from scipy.special import expit, softmax
from victims import LinearVictim, build_sequential_model, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, evaluate, inspect
from fissure.engine.core.preprocessing import PRESETS
from fissure.engine.victim.graph_inputs import read_input
from fissure.engine.victim.onnx_file import list_external_files

OPTIONS = {"eps": "5/255", "budget": 60, "preprocess": "unit"}
HEADS = {
    "logits": [],
    "probabilities": [("Softmax", [], {"axis": 1})],
    "log-probabilities": [("LogSoftmax", [], {"axis": 1})],
    "float16": [("Softmax", [], {"axis": 1}), ("Cast", [], {"to": TensorProto.FLOAT16})],
    "float64": [("Cast", [], {"to": TensorProto.DOUBLE})],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def run_attack(tmp_path):
    def evaluate_graph(graph, victim, **options):
        onnx.save(graph, tmp_path / "m.onnx")
        images, labels = victim.generate_images(16)
        return evaluate(tmp_path / "m.onnx", images, **{"labels": labels} | OPTIONS | options)

    return evaluate_graph


def compute_reference_outcomes(victim, **options):
    images, labels = victim.generate_images(16)
    expected_outcomes = get_outcomes(evaluate(victim, images, labels=labels, **OPTIONS | options))
    assert len({row[2] for row in expected_outcomes}) > 2
    return expected_outcomes


@settings(max_examples=60)
@given(
    form=st.sampled_from(
        [(3, "nchw"), (3, "nhwc"), (1, "nchw"), (1, "nhwc"), (1, "plain"), (1, "flat"), (3, "flat")]
    ),
    dtype=st.sampled_from([np.float32, np.float16, np.float64, np.uint8]),
    head=st.sampled_from(list(HEADS)),
    batch=st.sampled_from(["N", 1, 5]),
    unit_axes=st.booleans(),
)
def test_layouts_dtypes_and_output_kinds_match_reference_model(
    directory, form, dtype, head, batch, unit_axes
):
    channels, layout = form
    victim = LinearVictim.create_random((channels, 7, 7))
    unsqueeze_steps = [("Unsqueeze", [np.array([2, 3])], {})] * unit_axes
    steps = unsqueeze_steps + HEADS[head] if head in ("float16", "float64") else HEADS[head] + unsqueeze_steps
    path = victim.save(
        directory / "m.onnx",
        layout=layout,
        dtype=dtype,
        head=steps,
        batch=batch,
        output_dims=[batch, 4] + [1, 1] * unit_axes,
    )
    flags = {
        "preprocess": None if dtype == np.uint8 else "unit",
        "layout": "nchw" if form == (3, "flat") else None,
    }
    images, labels = victim.generate_images(16)
    assert get_outcomes(
        evaluate(path, images, labels=labels, **OPTIONS | flags)
    ) == compute_reference_outcomes(victim)


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "mnist"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_graph_preprocessing_matches_numpy_preprocessing(name, channels):
    from fissure.engine import Setup
    from fissure.engine.device.cpu import Device
    from fissure.engine.device.network import Network
    from fissure.engine.victim.graph import wrap_input

    preset, preprocessing = PRESETS[name], Setup(preprocess=name, channels=channels).preprocessing
    identity_model = build_sequential_model(
        [("Identity", [], {})], np.float32, ["N", 3, 4, 4], ["N", 3, 4, 4]
    )
    images = np.random.default_rng(0).random((2, 3, 4, 4), np.float32)
    ordered_images = images[:, ::-1] if preset.bgr else images
    expected = (ordered_images * preset.scale - np.reshape(preset.mean, (-1, 1, 1))) / np.reshape(
        preset.std, (-1, 1, 1)
    )
    expected = expected if (channels == "bgr") == preset.bgr else expected[:, ::-1]
    (actual_input,) = Network(wrap_input(identity_model, preprocessing).SerializeToString(), Device()).run(
        {"pixels": images}, ["t1"]
    )
    np.testing.assert_allclose(actual_input, expected, atol=1e-4)
    np.testing.assert_allclose(preprocessing.apply(images), expected, atol=1e-4)
    np.testing.assert_allclose(preprocessing.invert(actual_input), images, atol=1e-5)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("dims", [["N"], ["N", 1]])
def test_single_score_is_treated_as_two_classes(run_attack, sigmoid, dims):
    victim = LinearVictim.create_random(classes=2)
    head = [
        ("MatMul", [np.array([[-1], [1]], np.float32)], {}),
        ("Reshape", [np.array([-1, 1][: len(dims)])], {}),
    ]
    graph = victim.build_graph(head=head + [("Sigmoid", [], {})] * sigmoid, output_dims=dims)
    assert get_outcomes(run_attack(graph, victim)) == compute_reference_outcomes(victim)


def test_threshold_sets_decision_boundary():
    victim = LinearVictim.create_random(classes=2)
    images, _ = victim.generate_images(60)
    margin = np.diff(victim(to_nchw_pixels(images)))[:, 0]
    run = evaluate(lambda x: expit(np.diff(victim(x))), images, eps="6/255", budget=80, threshold=0.8)
    assert [result.label for result in run.results] == (expit(margin) > 0.8).tolist()
    assert run.summary["fooled"] > 30


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_saturated_softmax_is_bypassed_for_loss(run_attack, dtype):
    victim = LinearVictim.create_random()
    head = [("Mul", [np.float32(4096)], {}), ("Softmax", [], {}), ("Cast", [], {"to": dtype})]
    run = run_attack(victim.build_graph(head=head), victim)
    assert get_outcomes(run) == compute_reference_outcomes(victim) and run.summary["verdict"] == "complete"
    # With `output_kind` set, the search uses the saturated probabilities, so the loss is constant.
    assert (
        run_attack(
            victim.build_graph(head=head), victim, output_kind="probabilities", attack="mosaic"
        ).summary["verdict"]
        == "inconclusive"
    )


def test_callable_probabilities_use_log_loss():
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(16)
    run = evaluate(lambda x: softmax(8 * victim(x), axis=1), images, labels=labels, **OPTIONS)
    assert "probabilities" in run.summary["preflight"]["facts"]["output"]
    assert [row[1] for row in get_outcomes(run)] == [row[1] for row in compute_reference_outcomes(victim)]


def test_label_output_requires_label_only_attack(run_attack):
    victim = LinearVictim.create_random()
    graph = victim.build_graph(head=[("ArgMax", [], {"axis": 1, "keepdims": 0})], output_dims=["N"])
    summary = run_attack(graph, victim, attack="square").summary
    assert (summary["verdict"], summary["robust_accuracy"]) == ("inconclusive", None)
    assert "only a label" in summary["doubts"][0]
    run = run_attack(graph, victim)
    assert run.summary["verdict"] == "complete" and run.summary["auto"].startswith("rays")
    assert get_outcomes(run) == get_outcomes(run_attack(victim.build_graph(), victim, feedback="label"))


def test_zipmap_is_removed_and_provides_class_names(run_attack):
    victim, class_names = LinearVictim.create_random(), ["ant", "bee", "cat", "dog"]
    graph = victim.build_graph(head=HEADS["probabilities"])
    graph.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    graph.graph.node.append(helper.make_node("ArgMax", ["t8"], ["label"], axis=1, keepdims=0))
    graph.graph.node.append(
        helper.make_node("ZipMap", ["t8"], ["map"], domain="ai.onnx.ml", classlabels_strings=class_names)
    )
    map_type = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    graph.graph.output[0].CopyFrom(helper.make_tensor_value_info("label", TensorProto.INT64, ["N"]))
    graph.graph.output.append(helper.make_value_info("map", helper.make_sequence_type_proto(map_type)))
    run = run_attack(graph, victim, labels=[class_names[label] for label in victim.generate_images(16)[1]])
    assert get_outcomes(run) == compute_reference_outcomes(victim)


def build_model_with_outputs(victim, **outputs):
    """Build a model with `outputs`, which maps each output name to (source tensor, shape)."""
    graph = victim.build_graph(head=HEADS["probabilities"])
    del graph.graph.output[:]
    for name, (source, dims) in outputs.items():
        graph.graph.node.append(helper.make_node("Identity", [source], [name]))
        graph.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
    return graph


def test_score_output_is_selected_among_multiple_outputs(run_attack):
    victim = LinearVictim.create_random()
    feature_spec, score_spec = ("t4", ["N", 240]), ("t8", ["N", 4])
    assert get_outcomes(
        run_attack(build_model_with_outputs(victim, features=feature_spec, logits=score_spec), victim)
    ) == compute_reference_outcomes(victim)
    assert get_outcomes(
        run_attack(build_model_with_outputs(victim, aux_logits=feature_spec, logits=score_spec), victim)
    ) == compute_reference_outcomes(victim)
    assert get_outcomes(
        run_attack(build_model_with_outputs(victim, a=("t7", ["N", 4]), b=score_spec), victim)
    ) == compute_reference_outcomes(victim)
    ambiguous_model = build_model_with_outputs(victim, a=feature_spec, b=score_spec)
    with pytest.raises(InputError, match=r"a \[\?, 240\], b \[\?, 4\]. Name one with --output"):
        run_attack(ambiguous_model, victim)
    assert get_outcomes(run_attack(ambiguous_model, victim, output="b")) == compute_reference_outcomes(victim)
    with pytest.raises(InputError, match="no output named c"):
        run_attack(ambiguous_model, victim, output="c")


def test_detectors_segmenters_and_extra_inputs_raise_input_error(run_attack):
    victim = LinearVictim.create_random()
    with pytest.raises(InputError, match="detector"):
        run_attack(
            build_model_with_outputs(victim, boxes=("t4", ["N", 240]), scores=("t8", ["N", 4])), victim
        )
    for dims in (["N", 3, 8, 10], ["N", 3, "H", "W"], None):
        with pytest.raises(InputError, match="segmenter"):
            run_attack(build_sequential_model([("Relu", [], {})], np.float32, ["N", 3, 8, 10], dims), victim)
    graph = victim.build_graph()
    graph.graph.input.append(helper.make_tensor_value_info("age", TensorProto.FLOAT, ["N", 1]))
    with pytest.raises(InputError, match=r"2 required inputs \(t0, age\)"):
        run_attack(graph, victim)


@pytest.mark.parametrize(
    ("dims", "hint"),
    [
        (["N", 3, 8, 3], "--layout"),
        (["N", 192], "--layout"),
        (["N", 4, 8, 8], "neither 1 nor 3"),
        (["N", 2, 3, 8, 8], "5 axes"),
        (["N", 3, "H", "W"], "--size"),
        (["N", 80], "--size"),
    ],
)
def test_ambiguous_input_shape_raises_error_with_hint(tmp_path, dims, hint):
    onnx.save(
        build_sequential_model([("Flatten", [], {})], np.float32, dims, ["N", "K"]), tmp_path / "m.onnx"
    )
    with pytest.raises(InputError, match=hint):
        inspect(tmp_path / "m.onnx")


def test_dynamic_size_is_resolved_from_flag_or_uniform_images(run_attack, tmp_path):
    from PIL import Image

    victim = LinearVictim.create_random()
    graph = victim.build_graph()
    for axis in graph.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    run = run_attack(graph, victim)
    assert get_outcomes(run) == compute_reference_outcomes(victim) and any(
        "input size is dynamic" in note for note in run.summary["preflight"]["notes"]
    )

    for image_size in (20, 30):
        Image.new("RGB", (image_size, image_size)).save(tmp_path / f"{image_size}.png")
    image_paths = [tmp_path / "20.png", tmp_path / "30.png"]
    with pytest.raises(InputError, match="--size"):
        inspect(tmp_path / "m.onnx", image_paths)
    assert "8x10" in inspect(tmp_path / "m.onnx", image_paths, size=(8, 10)).facts["resizing"]


def test_model_without_batch_axis_matches_reference_model(run_attack):
    victim = LinearVictim.create_random()
    graph = victim.build_graph(batch=1, head=[("Reshape", [np.array([4])], {})], output_dims=[4])
    del graph.graph.input[0].type.tensor_type.shape.dim[0]
    assert get_outcomes(run_attack(graph, victim)) == compute_reference_outcomes(victim)


@pytest.mark.parametrize("opset", [6, 7, 9])
def test_old_opsets_with_initializer_inputs_run_without_warnings(run_attack, capfd, opset):
    victim = LinearVictim.create_random()
    steps = [
        ("Flatten", [], {}),
        ("Gemm", [victim.weights / 256, victim.bias / 256], {"broadcast": 1} if opset < 7 else {}),
    ]
    graph = build_sequential_model(steps, np.float32, [1, *victim.shape], [1, 4], opset)
    graph.ir_version = 3
    graph.graph.input.extend(
        helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.graph.initializer
    )
    assert get_outcomes(run_attack(graph, victim, preprocess="byte")) == compute_reference_outcomes(victim)
    assert capfd.readouterr().err == ""


def test_external_weights_are_loaded_hashed_and_required(tmp_path):
    victim, path = LinearVictim.create_random(), tmp_path / "m.onnx"
    images, labels = victim.generate_images(16)
    onnx.save(
        victim.build_graph(), path, save_as_external_data=True, location="weights.bin", size_threshold=100
    )
    assert get_outcomes(
        evaluate(path, images, labels=labels, out=tmp_path / "run", **OPTIONS)
    ) == compute_reference_outcomes(victim)

    weights_path = tmp_path / "weights.bin"
    weights_path.write_bytes(np.float32(3).tobytes() + weights_path.read_bytes()[4:])
    with pytest.raises(InputError, match="model_sha256"):
        evaluate(path, images, labels=labels, out=tmp_path / "run", **OPTIONS)
    weights_path.unlink()
    with pytest.raises(InputError, match=r"weights\.bin, which is missing"):
        inspect(path)


def test_external_files_are_listed_from_attributes_subgraphs_and_functions():
    def build_tensor(location):
        entry = onnx.StringStringEntryProto(key="location", value=location)
        return TensorProto(data_location=TensorProto.EXTERNAL, external_data=[entry])

    def build_constant(location):
        return helper.make_node("Constant", [], [location], value=build_tensor(location))

    branch = helper.make_graph([build_constant("a")], "branch", [], [], [build_tensor("b")])
    nodes = [helper.make_node("If", [], [], then_branch=branch), build_constant("c")]
    function = helper.make_function("test", "f", [], [], [build_constant("d")], [])
    graph = helper.make_graph(nodes, "main", [], [], [build_tensor("e"), TensorProto(name="inline")])
    assert list_external_files(helper.make_model(graph, functions=[function])) == list("abcde")


@pytest.mark.parametrize("batch", [1, 5])
def test_fixed_batch_becomes_dynamic_only_if_outputs_are_unchanged(run_attack, ort_row_counts, batch):
    victim = LinearVictim.create_random()
    dynamic_run = run_attack(victim.build_graph(batch=batch), victim, batch_size=8)
    assert (
        max(ort_row_counts.bound) == 8 and "any size" in dynamic_run.summary["preflight"]["facts"]["batches"]
    )

    # The two Reshape nodes are an identity at batch size `batch`, and fail at any other batch size.
    fixed_reshapes = [("Reshape", [np.array([batch * 4])], {}), ("Reshape", [np.array([-1, 4])], {})]
    ort_row_counts.bound.clear(), ort_row_counts.unbound.clear()
    fixed_run = run_attack(victim.build_graph(batch=batch, head=fixed_reshapes), victim, batch_size=8)
    assert set(ort_row_counts.bound) == {batch} and count_reported_rows(fixed_run) == ort_row_counts.total
    assert get_outcomes(fixed_run) == get_outcomes(dynamic_run) == compute_reference_outcomes(victim)


@pytest.mark.parametrize("batch", ["N", 1, 5])
def test_batch_dependent_model_is_queried_unbatched(run_attack, ort_row_counts, batch):
    victim = LinearVictim.create_random()
    graph = victim.build_graph(batch=batch)
    graph.graph.node.append(helper.make_node("ReduceMax", ["t7", "axis"], ["batch_max"]))
    graph.graph.node.append(helper.make_node("Add", ["t7", "batch_max"], ["sum"]))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "axis"))
    graph.graph.output[0].name = "sum"
    run = run_attack(graph, victim, batch_size=8)
    assert "one by one" in run.summary["preflight"]["facts"]["batches"]
    assert (
        get_outcomes(run) == compute_reference_outcomes(victim)
        and count_reported_rows(run) == ort_row_counts.total
    )


def test_dynamically_quantised_model_is_queried_unbatched(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(LinearVictim.create_random().save(tmp_path / "float.onnx"), tmp_path / "int8.onnx")
    assert "quantisation depends on the whole batch" in inspect(tmp_path / "int8.onnx").facts["batches"]


@pytest.mark.parametrize(
    "content",
    [b"", b"not a model", LinearVictim.create_random().build_graph().SerializeToString()[:900]],
    ids=len,
)
def test_invalid_onnx_file_raises_error_with_path(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"m\.onnx is not an ONNX model"):
        inspect(tmp_path / "m.onnx")


def test_unsupported_operator_raises_error_with_name(run_attack):
    victim = LinearVictim.create_random()
    with pytest.raises(InputError, match=r"cannot load the model.*Wobble"):
        run_attack(victim.build_graph(head=[("Wobble", [], {})]), victim)


def test_single_image_callable_matches_reference_model():
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(16)
    run = evaluate(lambda x: victim(x.reshape(1, *victim.shape)), images, labels=labels, **OPTIONS)
    assert get_outcomes(run) == compute_reference_outcomes(victim)


def test_single_score_output_is_selected_over_embedding_by_name(run_attack):
    victim = LinearVictim.create_random(classes=2)
    graph = victim.build_graph(head=[("MatMul", [np.float32([[-1], [1]])], {})], output_dims=["N", 1])
    graph.graph.node[-1].output[0] = graph.graph.output[0].name = "logit"
    graph.graph.output.append(helper.make_tensor_value_info("t4", TensorProto.FLOAT, ["N", 240]))
    assert get_outcomes(run_attack(graph, victim)) == compute_reference_outcomes(victim)


def test_8_bit_quantised_scores_give_inconclusive_verdict(run_attack):
    victim, quant_params = LinearVictim.create_random(), [np.float32(0.05), np.int8(0)]
    graph = victim.build_graph(
        head=[("QuantizeLinear", quant_params, {}), ("DequantizeLinear", quant_params, {})]
    )
    summary = run_attack(graph, victim, eps="2/255", attack="mosaic").summary
    assert summary["held"] > 0 and summary["verdict"] == "inconclusive" and "8 bits" in summary["doubts"][0]
    assert run_attack(graph, victim, eps="60/255", budget=500).summary["robust_accuracy"] == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("classes", "probability"), [((3, 5), False), ((1, 2), True), (("x", "y", "z"), True), ((0, 1, 2), False)]
)
def test_scikit_learn_label_output_determines_prediction(tmp_path, classes, probability):
    to_onnx = pytest.importorskip("skl2onnx", reason="the sklearn extra is not installed").to_onnx
    from sklearn.svm import SVC

    images, class_indices = LinearVictim.create_random((1, 4, 4), len(classes)).generate_images(
        150, spread=60
    )
    features, labels = to_nchw_pixels(images).reshape(150, 16), np.array(classes)[class_indices]
    model = SVC(probability=probability, random_state=0).fit(features, labels)
    onnx.save(to_onnx(model, features[:1], target_opset=18), tmp_path / "m.onnx")
    options = {"labels": labels, "preprocess": "unit", "pixels": "float", "eps": 0.15, "budget": 300}
    run = evaluate(tmp_path / "m.onnx", images, out=tmp_path / "run", **options)

    assert [classes[result.clean_prediction] for result in run.results] == model.predict(features).tolist()
    successes = [result for result in run.results if result.status == "fooled"]
    saved_images = np.array([np.load(run.directory / result.file).ravel() for result in successes])
    assert len(successes) > 100 and model.predict(saved_images).tolist() == [
        classes[result.prediction] for result in successes
    ]
    targeted_run = evaluate(tmp_path / "m.onnx", images, target=classes[1], limit=10, **options)
    assert {result.target for result in targeted_run.results} == {1}


def test_logit_mostly_in_unit_range_is_not_inferred_as_sigmoid():
    images = np.full((200, 2, 2, 1), 140, np.uint8)
    images[:5] = 10
    report = inspect(lambda x: x.mean(axis=(1, 2, 3)) - 0.1, images)
    assert report.facts["output"].endswith("logit of 2 classes")


@pytest.mark.parametrize(
    ("channels", "layout", "dims"),
    [
        (1, "nchw", [1, 64, 1]),
        (1, "nchw", ["N", 1, 64]),
        (1, "nchw", ["N", 64, 1, 1]),
        (1, "nchw", ["N", 1, 1, 64]),
        (3, "nchw", [1, 3, 64]),
        (3, "nhwc", ["N", 64, 3]),
    ],
)
def test_flat_input_with_extra_axes_is_read_as_square_image(run_attack, channels, layout, dims):
    victim = LinearVictim.create_random((channels, 8, 8))
    graph = victim.build_graph(layout)
    graph.graph.input[0].CopyFrom(helper.make_tensor_value_info("t0", TensorProto.FLOAT, dims))
    assert get_outcomes(run_attack(graph, victim)) == compute_reference_outcomes(victim)


def test_opset_6_runs_without_initializer_inputs(run_attack):
    victim = LinearVictim.create_random()
    kernel = victim.weights.T.reshape(-1, *victim.shape) * np.float32(255 / 256)
    steps = [("Conv", [kernel, victim.bias / 256], {}), ("Flatten", [], {})]
    graph = build_sequential_model(steps, np.float32, ["N", *victim.shape], ["N", 4], opset=6)
    graph.ir_version = 3
    assert run_attack(graph, victim).summary["clean_correct"] == 16


def test_report_renders_single_column_image(tmp_path):
    victim = LinearVictim.create_random((1, 784, 1))
    run = evaluate(victim, victim.generate_images(4)[0], size=(784, 1), budget=50, out=tmp_path)
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3 * run.summary["fooled"] > 0


@pytest.mark.parametrize(
    ("element_type", "dims", "operator"),
    [(TensorProto.UINT8, ["size"], "Identity"), (TensorProto.STRING, [1], "DecodeImage")],
)
def test_encoded_file_input_is_rejected_with_its_cause(tmp_path, element_type, dims, operator):
    graph = helper.make_graph(
        [helper.make_node(operator, ["file"], ["y"])],
        "decoder",
        [helper.make_tensor_value_info("file", element_type, dims)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 4])],
    )
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"encoded image file.*without the decoder"):
        inspect(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("operator", "axes", "shape", "layout"),
    [
        ("Conv", ["a", "b", "c", "d"], (1, 8, 10), "nchw"),
        ("Mul", ["batch_size", "num_channels", "height", "width"], (3, 8, 10), "nchw"),
        ("Mul", ["batch_size", "height", "width", "channels"], (3, 8, 10), "nhwc"),
    ],
)
def test_dynamic_channel_axis_is_inferred(operator, axes, shape, layout):
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "w"], ["y"])],
        "dynamic",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, axes)],
        [],
        [helper.make_tensor("w", TensorProto.FLOAT, [1, 1, 1, 1], [1.0])],
    )
    image = read_input(helper.make_model(graph), None, (8, 10))
    assert (image.shape, image.layout) == (shape, layout)
