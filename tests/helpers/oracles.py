"""Other libraries' Swins, small and random, each with a function that returns its stage outputs."""

import timm.models
import torchvision.models.swin_transformer as tv
import transformers
from torch import nn

from tests.helpers import SMALL_BACKBONE, randomize_module

SIZE = dict(
    embed_dim=SMALL_BACKBONE["embed_dims"],
    depths=list(SMALL_BACKBONE["depths"]),
    num_heads=list(SMALL_BACKBONE["num_heads"]),
)


def from_timm(v2, window, **options):
    model_class = timm.models.SwinTransformerV2 if v2 else timm.models.SwinTransformer
    model = model_class(
        **SIZE, window_size=window, always_partition=True, strict_img_size=False, **options
    )

    def compute_stages(images):
        x = model.patch_embed(images)
        return [(x := stage(x)).permute(0, 3, 1, 2) for stage in model.layers]

    return randomize_module(model), compute_stages


def from_torchvision(v2, window):
    v2_layers = (
        dict(block=tv.SwinTransformerBlockV2, downsample_layer=tv.PatchMergingV2) if v2 else {}
    )
    model = tv.SwinTransformer([4, 4], **SIZE, window_size=[window] * 2, **v2_layers)

    def compute_stages(x):
        return [(x := layer(x)).permute(0, 3, 1, 2) for layer in model.features][1::2]

    return randomize_module(model), compute_stages


def from_transformers(v2, window, **options):
    family = "Swinv2" if v2 else "Swin"
    config = getattr(transformers, f"{family}Config")(
        **SIZE, window_size=window, image_size=1024, out_indices=[1, 2, 3, 4], **options
    )
    model = getattr(transformers, f"{family}Backbone")(config)
    return randomize_module(model), lambda images: model(images).feature_maps


def remove_output_norms(backbone):
    for stage in backbone.out_indices:
        setattr(backbone, f"norm{stage}", nn.Identity())
    return backbone.eval()
