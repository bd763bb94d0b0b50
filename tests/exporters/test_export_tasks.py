"""Exports of zero-shot, embedding and multi-label models, compared with transformers' own outputs."""

import string

import numpy as np
import pytest
import torch
import transformers
from export_helpers import read_exported_setup, run_model

from fissure.engine import InputError, Setup, evaluate, inspect
from fissure.exporters.export import export
from fissure.exporters.loaders.torch_model import load_with_preprocessing

LAYER_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION_CONFIG = LAYER_CONFIG | {"image_size": 16, "patch_size": 8}
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 4, 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)
PIXELS = IMAGES.transpose(0, 3, 1, 2) / np.float32(255)
CLASS_NAMES = ("cat", "sea lion", "a {brace}")


def save_model(network, directory):
    """Return the source, and the processor's tensor for IMAGES."""
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    network.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"hf:{directory}", processor(list(IMAGES), return_tensors="pt")["pixel_values"]


def save_dual_encoder(family, directory):
    """Return the source, and a function from texts to transformers' output for IMAGES."""
    torch.manual_seed(0)
    characters = string.ascii_lowercase + ".{}"
    tokens = [*characters, *(f"{character}</w>" for character in characters)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])
    tokenizer.save_pretrained(directory)
    text_config = LAYER_CONFIG | {"vocab_size": len(tokens), "max_position_embeddings": 40}
    text_config |= dict.fromkeys(("bos_token_id", "pad_token_id", "eos_token_id"), len(tokens) - 1)
    config = getattr(transformers, f"{family}Config")(text_config=text_config, vision_config=VISION_CONFIG)
    network = transformers.AutoModel.from_config(config)
    if family == "Siglip":
        network.logit_scale.data.fill_(2), network.logit_bias.data.fill_(-3)
    source, pixel_values = save_model(network, directory)
    padding = {"padding": True} if family == "CLIP" else {"padding": "max_length", "max_length": 40}

    @torch.no_grad()
    def run_network(template):
        texts = [template.replace("{}", name) for name in CLASS_NAMES]
        return network(**tokenizer(texts, return_tensors="pt", **padding), pixel_values=pixel_values)

    return source, run_network


@torch.no_grad()
def run_source(source, setup, prompts=()):
    module, _, setup = load_with_preprocessing(source, setup, None, prompts)
    return module(torch.from_numpy(PIXELS)).numpy(), setup


def test_clip_exports_as_classifier_with_transformers_logits(fissure, tmp_path):
    source, run_network = save_dual_encoder("CLIP", tmp_path / "clip")
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    status, stdout, stderr = fissure("export", source, "--classes", "classes.txt", "--out", "clip.onnx")
    assert status == 0 and "logits for 3 named classes" in stdout, stderr
    expected = run_network("This is a photo of {}.").logits_per_image.numpy()
    assert np.ptp(expected, axis=0).min() > 0.01 and np.ptp(expected, axis=1).min() > 0.01
    np.testing.assert_allclose(run_model("clip.onnx", PIXELS), expected, atol=1e-4)
    run = evaluate("clip.onnx", IMAGES, eps=0)
    assert [result.prediction for result in run.results] == expected.argmax(axis=1).tolist()
    assert run.summary["task"] == "classification" and run.class_names == CLASS_NAMES


def test_siglip_scale_bias_and_padding_match_transformers(tmp_path):
    source, run_network = save_dual_encoder("Siglip", tmp_path)
    logits, _ = run_source(source, Setup(class_names=CLASS_NAMES), ["a {}."])
    np.testing.assert_allclose(logits, run_network("a {}.").logits_per_image, atol=1e-4)


def test_clip_prompts_are_averaged_and_invalid_requests_raise(tmp_path):
    source, run_network = save_dual_encoder("CLIP", tmp_path)
    first_output, second_output = map(run_network, prompts := ["a {}.", "the {} in snow"])
    class_vectors = torch.nn.functional.normalize(first_output.text_embeds + second_output.text_embeds)
    expected = np.exp(2.6592) * (first_output.image_embeds @ class_vectors.T).numpy()
    np.testing.assert_allclose(
        run_source(source, Setup(class_names=CLASS_NAMES), prompts)[0], expected, atol=1e-3
    )
    embeddings, _ = run_source(source, Setup(task="embedding"))
    np.testing.assert_allclose(
        embeddings / np.linalg.norm(embeddings, axis=1)[:, None], first_output.image_embeds, atol=1e-5
    )
    for class_names, prompts, message in (
        (None, [], "--classes FILE.*--task embedding"),
        (("cat", "CAT"), [], "scores would tie"),
        (("cat", "dog" * 20), [], "exceeds the model's 40 tokens"),
        (CLASS_NAMES, ["a photo"], "needs {}"),
    ):
        with pytest.raises(InputError, match=message):
            run_source(source, Setup(class_names=class_names), prompts)


def test_backbone_is_an_embedding_by_default(tmp_path):
    network = transformers.Dinov2Model(transformers.Dinov2Config(**VISION_CONFIG, initializer_range=0.3))
    source, pixel_values = save_model(network, tmp_path)
    embeddings, setup = run_source(source, Setup())
    np.testing.assert_allclose(embeddings, network(pixel_values).pooler_output.detach(), atol=1e-4)
    assert setup.task == "embedding"


def test_embedding_export_keeps_final_activation_and_needs_threshold(tmp_path):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 5), torch.nn.Softmax(1))
    export(
        network, path := tmp_path / "model.onnx", Setup(preprocess="unit", size=(16, 16), task="embedding")
    )
    expected = network(torch.from_numpy(PIXELS)).detach()
    np.testing.assert_allclose(run_model(path, PIXELS, "embedding"), expected, atol=1e-5)
    with pytest.raises(InputError, match="--task embedding needs --threshold"):
        inspect(path)
    assert "cosine 0.9" in inspect(path, threshold=0.9).facts["task"]


def test_module_with_logits_needs_output_name_for_embedding():
    class TwoHeads(torch.nn.Module):
        def forward(self, pixels):
            return {"logits": pixels.mean((2, 3)), "features": pixels.mean((1, 2))}

    options = {"preprocess": "unit", "size": (16, 16), "task": "embedding", "threshold": 0.9}
    with pytest.raises(InputError, match="--output"):
        run_source(TwoHeads(), Setup(**options))
    with pytest.raises(InputError, match="embedding with --output"):
        inspect(TwoHeads(), IMAGES, **options)
    assert "16 values" in inspect(TwoHeads(), IMAGES, output="features", **options).facts["output"]


def test_classifier_without_pooler_weights_gives_class_token(tmp_path):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG))
    source, pixel_values = save_model(network, tmp_path)
    expected = network.vit(pixel_values).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(run_source(source, Setup(task="embedding"))[0], expected, atol=1e-4)


def test_multi_label_export_stores_task_and_thresholds(tmp_path):
    labels = dict(enumerate(CLASS_NAMES))
    config = transformers.ViTConfig(
        **VISION_CONFIG, id2label=labels, problem_type="multi_label_classification"
    )
    source, _ = save_model(transformers.ViTForImageClassification(config), tmp_path)
    _, setup = run_source(source, Setup(threshold=str(tmp_path / "thresholds.csv")))
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    (tmp_path / "thresholds.csv").write_text("label,threshold\nsea lion,0.25\na {brace},0.75\ncat,0.5\n")
    export(network, path := tmp_path / "model.onnx", setup)
    assert read_exported_setup(path)["threshold"] == [0.5, 0.25, 0.75]
    criterion = evaluate(path, IMAGES, eps=0).summary["settings"]["criterion"]
    assert (criterion["task"], criterion["units"]) == ("multilabel", "logit")
    np.testing.assert_allclose(criterion["thresholds"], [0, -np.log(3), np.log(3)])
