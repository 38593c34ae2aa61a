"""The backbones that OpenMMLab configs name, with pretrained weight loading."""
