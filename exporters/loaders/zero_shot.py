"""A CLIP-style model as an ordinary classifier: its text embeddings become a fixed linear layer."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fissure.engine.core.errors import InputError
from fissure.exporters.graph.agreement import OUTPUT_TOLERANCE, create_probe_pixels, require_close

DEFAULT_PROMPT = "This is a photo of {}."
"""The template of transformers' zero-shot-image-classification pipeline."""
_TEXT_BATCH_SIZE = 64


class ImageEncoder(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self.network.get_image_features(pixel_values=pixels).pooler_output
        return embeddings


class ZeroShotClassifier(nn.Module):
    def __init__(self, network: Any, text_embeddings: Tensor) -> None:
        """`text_embeddings` has one row of unit length per class."""
        super().__init__()
        self.encoder, self.head = ImageEncoder(network), nn.Linear(*text_embeddings.shape[::-1])
        self.head.weight.data = text_embeddings * network.logit_scale.detach().exp()
        self.head.bias.data.fill_(float(getattr(network, "logit_bias", torch.zeros(())).detach()))

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(functional.normalize(self.encoder(pixels), dim=1))
        return logits


@torch.no_grad()
def create_zero_shot_classifier(
    network: Any, tokenizer: Any, class_names: Sequence[str], prompts: Sequence[str]
) -> ZeroShotClassifier:
    """Build a classifier whose class weights are the normalised means of the normalised prompt embeddings."""
    if invalid_prompts := [prompt for prompt in prompts if "{}" not in prompt]:
        raise InputError(f"--prompt is {invalid_prompts[0]!r}. It needs {{}} as the class placeholder.")
    if len(class_names) < 2:
        raise InputError(f"--classes must list at least two classes, got {len(class_names)}.")
    config, embeddings = network.config, []
    side = config.vision_config.image_size
    pixels = torch.from_numpy(create_probe_pixels(1, (config.vision_config.num_channels, side, side)))
    for prompt in prompts or [DEFAULT_PROMPT]:
        texts = [prompt.replace("{}", name) for name in class_names]
        batches = _tokenize_texts(tokenizer, texts, config.text_config.max_position_embeddings)
        outputs = [network(**tokens, pixel_values=pixels) for tokens in batches]
        embeddings.append(functional.normalize(torch.cat([output.text_embeds for output in outputs]), dim=1))
        require_close(
            "zero-shot output",
            ZeroShotClassifier(network, embeddings[-1])(pixels).numpy(),
            torch.cat([output.logits_per_image for output in outputs], dim=1).numpy(),
            OUTPUT_TOLERANCE,
        )
    return ZeroShotClassifier(network, functional.normalize(torch.stack(embeddings).mean(dim=0), dim=1))


def _tokenize_texts(tokenizer: Any, texts: Sequence[str], max_length: int) -> list[Any]:
    token_rows = [tuple(row) for row in tokenizer(list(texts))["input_ids"]]
    row_counts = Counter(token_rows)
    for text, row in zip(texts, token_rows, strict=True):
        if len(row) > max_length:
            raise InputError(f"The prompt {text[:100]!r} exceeds the model's {max_length} tokens.")
        if row_counts[row] > 1:
            raise InputError(
                f"Two classes have prompts with the same tokens as {text[:100]!r}, so their scores would tie."
            )
    # SigLIP reads the last position, so it needs the full length. Padding has no effect on CLIP.
    return [
        tokenizer(list(batch), padding="max_length", max_length=max_length, return_tensors="pt")
        for batch in batched(texts, _TEXT_BATCH_SIZE, strict=False)
    ]
