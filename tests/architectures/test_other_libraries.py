"""Checkpoints that transformers does not write pass the same proof."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from tests.support.family_models import SAMPLES, randomised
from tests.support.family_proof import Proof
from tests.support.mistral import native_name

BLOCKS = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
BLOCKS |= {"patch_size": 1, "in_channels": 4, "out_channels": 4, "joint_attention_dim": 12}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **BLOCKS, num_single_layers=2, pooled_projection_dim=6, guidance_embeds=True
    )
    inputs = {"pooled_projections": torch.randn(1, 6), "guidance": torch.tensor([0.3])}
    return model, inputs | {"img_ids": torch.rand(9, 3), "txt_ids": torch.rand(5, 3)}


def qwen_image():
    return diffusers.QwenImageTransformer2DModel(**BLOCKS), {"img_shapes": [(1, 3, 3)]}


@pytest.mark.parametrize(("build", "blocks"), [(flux, 4), (qwen_image, 2)])
def test_a_diffusers_transformer_is_cut_and_staged_in_the_order_that_it_runs(tmp_path, build, blocks):
    torch.manual_seed(0)
    model, inputs = build()
    randomised(model).save_pretrained(tmp_path)
    inputs |= {"hidden_states": torch.randn(1, 9, 4), "encoder_hidden_states": torch.randn(1, 5, 12)}
    proof = Proof(model, tmp_path, inputs | {"timestep": torch.tensor([0.5])}, lambda model, stored: stored)
    assert set(proof.order) == set(proof.tensors)
    proof.check(tp=2, pp=blocks)


def test_mistrals_native_names_are_cut_as_their_twin_is(tmp_path):
    model = SAMPLES["mistral"].build()

    def reordered(name, tensor):
        """Mistral rotates neighbouring rows, transformers a head's halves. With 4 rows it goes both ways."""
        rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        return tensor.view(-1, 2, 2, 48).transpose(1, 2).reshape(tensor.shape) if rotated else tensor

    def load(model, stored):
        return {name: reordered(name, stored[native_name(name)]) for name in model.state_dict()}

    native = {native_name(name): reordered(name, tensor) for name, tensor in model.state_dict().items()}
    save_file(native, tmp_path / "consolidated.safetensors")
    sizes = {"dim": 48, "n_layers": 3, "n_heads": 8, "n_kv_heads": 2, "head_dim": 4, "hidden_dim": 40}
    (tmp_path / "params.json").write_text(json.dumps(sizes | {"vocab_size": 101}))
    Proof(model, tmp_path, load=load).check(tp=4, pp=2)
