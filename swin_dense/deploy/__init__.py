"""ONNX files with standard operators and any batch, height and width, verified before saving."""
