"""Swin and SwinV2 as plain PyTorch modules, with mmdet's parameter names."""

# Importing mmengine registers the backbones, which must not find this package half imported.
import mmengine  # noqa: F401
