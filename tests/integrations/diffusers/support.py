"""A small FLUX and a small Qwen-Image with random weights, and ways to compare their steps."""

import diffusers
import torch

from tilewright.integrations.diffusers import accelerate, restore

CHANNELS, TEXT_WIDTH, POOLED = 16, 24, 8
COMMON = {
    "in_channels": CHANNELS,
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "joint_attention_dim": TEXT_WIDTH,
}
REAL_HEADS = {"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
FAMILIES = {
    "flux": (
        diffusers.FluxTransformer2DModel,
        {"num_single_layers": 2, "pooled_projection_dim": POOLED},
    ),
    "qwen": (diffusers.QwenImageTransformer2DModel, {"out_channels": CHANNELS // 4}),
}
# One for the queries and one for the keys of each stream of each layer.
LAUNCHES = {"flux": 12, "qwen": 8}
TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 4e-2}


@torch.no_grad()
def unsettle(model):
    """Fresh norms are all alike, and fresh attention is too even and too faint to show mistakes."""
    for name, weight in model.named_parameters():
        if ".attn.norm_" in name:
            weight.normal_(1.5, 0.5)
        elif ".attn.to_v." in name or ".attn.add_v_proj." in name:
            weight *= 4
    return model.eval()


def transformer(family, device, dtype=torch.float16, **options):
    kind, own = FAMILIES[family]
    return unsettle(kind(**COMMON | own | options)).to(device).type(dtype)


def is_flux(model):
    return "pooled_projection_dim" in model.config


def inputs(model, device, batch=2, text=5, grid=(3, 4)):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(batch, *shape, generator=generator).to(device, model.dtype)

    common = {
        "hidden_states": normal(grid[0] * grid[1], CHANNELS),
        "encoder_hidden_states": normal(text, TEXT_WIDTH),
        "timestep": torch.full((batch,), 0.5, device=device),
    }
    if not is_flux(model):
        return common | {"img_shapes": [(1, *grid)] * batch}
    return common | {
        "pooled_projections": normal(POOLED),
        "txt_ids": torch.zeros(text, 3, device=device),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, *grid))).float().to(device),
    }


def pipeline(flux, device):
    """With a ControlNet, and the arguments of two steps. It needs no text encoder for them."""
    controlnet = diffusers.FluxControlNetModel(**COMMON | FAMILIES["flux"][1])
    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=1, shift_factor=0.1)
    whole = diffusers.FluxControlNetPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=flux,
        controlnet=controlnet.to(device).half(),
        vae=vae.to(device).half(),
        **dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"]),
    )
    prompt = inputs(flux, device, batch=1)
    return whole, {
        "prompt_embeds": prompt["encoder_hidden_states"],
        "pooled_prompt_embeds": prompt["pooled_projections"],
        "control_image": torch.rand(1, 3, 8, 8),
        "height": 8,
        "width": 8,
        "num_inference_steps": 2,
    }


@torch.no_grad()
def step(model, arguments):
    return model(**arguments).sample


def assert_close(got, expected):
    """Holds each token to the tolerance, so that a wrong one cannot hide among others."""
    assert got.dtype == expected.dtype
    errors = (got.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    assert errors.max() < TOLERANCE[got.dtype]


def assert_matches(model, arguments, backend=None):
    expected = step(restore(model), arguments)
    assert_close(step(accelerate(model, backend=backend), arguments), expected)


def attention(model):
    return model.transformer_blocks[0].attn


def notes(caplog):
    return [message for message in caplog.messages if "left to diffusers" in message]
