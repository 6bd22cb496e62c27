"""Inputs that take a pass through every part of a small transformers model."""

import inspect
from contextlib import suppress

import torch


def text_inputs(model):
    random, config = torch.Generator().manual_seed(1), model.config
    text = config.get_text_config()

    def tokens(length):
        # From all over the vocabulary, so that every rank embeds some.
        return torch.linspace(3, text.vocab_size - 2, length).long()[None]

    inputs = {"use_cache": False}
    if config.model_type == "vit":
        inputs["pixel_values"] = torch.randn(1, 3, config.image_size, config.image_size, generator=random)
    elif config.model_type == "whisper":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=random)
    else:
        inputs["input_ids"] = tokens(24)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens(9)
    if getattr(config, "add_cross_attention", False) or config.model_type == "trocr":
        inputs["encoder_hidden_states"] = torch.randn(1, 5, config.hidden_size, generator=random)
    if config.model_type == "mllama":
        inputs["cross_attention_states"] = torch.randn(1, 5, text.hidden_size, generator=random)
    return inputs


def image_pass(model):
    """A function that turns an image into embeddings. It does nothing unless a usual form of image suits."""
    embed = getattr(getattr(model, "model", None), "get_image_features", None)
    embed = getattr(model, "get_image_features", embed)
    vision = getattr(getattr(model, "config", None), "vision_config", None)
    if embed is None or vision is None:
        return list
    side, patch = int(torch.tensor(getattr(vision, "image_size", 16)).max()), 4  # It may be a pair.
    extras = {
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "image_sizes": torch.tensor([[side, side]]),
        "spatial_shapes": torch.tensor([[4, 4]]),
        "image_position_ids": torch.cartesian_prod(torch.arange(4), torch.arange(4))[None],
        "vision_feature_layer": -1,
    }
    extras = {key: value for key, value in extras.items() if key in inspect.signature(embed).parameters}
    patch_values = 3 * getattr(vision, "temporal_patch_size", 1) * patch * patch
    whole = (3, side, side)
    for shape in [
        (1, *whole),
        (1, 1, *whole),
        (16, patch_values),
        (1, 16, patch_values),
        (16, 3, patch, patch),
    ]:
        image = torch.rand(shape, generator=torch.Generator().manual_seed(3))
        with suppress(RuntimeError, ValueError, TypeError, LookupError), torch.no_grad():
            embed(image, **extras)
            return lambda image=image: [_first_tensor(embed(image, **extras).pooler_output)]
    return list


def _first_tensor(value):
    return value if isinstance(value, torch.Tensor) else _first_tensor(value[0])
