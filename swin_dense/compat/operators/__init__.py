"""Contains `_ext`, which is imported only as `mmcv._ext`."""
