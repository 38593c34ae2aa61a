"""The backbones that are compared, each as a module from images to its four feature maps."""

from collections.abc import Callable

import timm
import torch
import torchvision
import transformers
from mmdet.models.backbones import SwinTransformer
from torch import Tensor, nn

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.backbones.spec import SwinSpec

MODES = ("inference", "training")


class Adapter(nn.Module):
    def __init__(self, network: nn.Module, call: Callable[[nn.Module, Tensor], list]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.call(self.network, images))


def run_step(model: nn.Module, images: Tensor, mode: str, precision: str) -> None:
    training = mode == "training"
    model.train(training)
    autocast = torch.autocast(images.device.type, torch.bfloat16, enabled=precision == "bf16")
    with torch.set_grad_enabled(training), autocast:
        maps = model(images)
    if training:
        sum(out.square().mean() for out in maps).backward()
        model.zero_grad()


def get_constructors(
    v2: bool, arch: str, window: int, size: tuple[int, int]
) -> dict[str, Callable]:
    """Constructors by name. timm is told the size, which spares it building masks in each call."""
    spec = SwinSpec.from_arch(arch, {})
    shape = dict(embed_dim=spec.embed_dims, depths=[*spec.depths], num_heads=[*spec.num_heads])
    backbone_class = SwinV2Backbone if v2 else SwinBackbone

    def build_mmdet() -> nn.Module:
        return SwinTransformer(
            embed_dims=spec.embed_dims,
            depths=spec.depths,
            num_heads=spec.num_heads,
            window_size=window,
        )

    def build_timm(fused: bool) -> nn.Module:
        timm.layers.set_fused_attn(fused, experimental=fused)
        model_class = timm.models.SwinTransformerV2 if v2 else timm.models.SwinTransformer
        network = model_class(**shape, img_size=size, window_size=window, strict_img_size=False)

        def compute_stages(model: nn.Module, images: Tensor) -> list[Tensor]:
            x = model.patch_embed(images)
            return [x := stage(x) for stage in model.layers]

        return Adapter(network, compute_stages)

    def build_torchvision() -> nn.Module:
        source = torchvision.models.swin_transformer
        v2_layers = dict(
            block=source.SwinTransformerBlockV2, downsample_layer=source.PatchMergingV2
        )
        network = source.SwinTransformer(
            [4, 4], **shape, window_size=[window] * 2, **v2_layers if v2 else {}
        )
        return Adapter(
            network.features, lambda layers, x: [x := layer(x) for layer in layers][1::2]
        )

    def build_transformers() -> nn.Module:
        family = "Swinv2" if v2 else "Swin"
        config = getattr(transformers, f"{family}Config")(
            **shape, window_size=window, image_size=min(size), out_indices=[1, 2, 3, 4]
        )
        network = getattr(transformers, f"{family}Backbone")(config)
        return Adapter(network, lambda model, images: model(images).feature_maps)

    constructors = {
        "swin_dense": lambda: backbone_class(arch, window_size=window),
        "mmdet": build_mmdet,
        "timm": lambda: build_timm(fused=False),
        "timm, fused attention": lambda: build_timm(fused=True),
        "torchvision": build_torchvision,
        "transformers": build_transformers,
    }
    unsupported = ("mmdet", "timm, fused attention") if v2 else ()
    return {name: build for name, build in constructors.items() if name not in unsupported}
