"""Resolving, reading, converting and strictly loading checkpoints."""

# Importing mmengine registers the backbones, which must not find this package half imported.
import mmengine  # noqa: F401
