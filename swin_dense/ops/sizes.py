"""Integer arithmetic that is also valid for symbolic sizes and in exported graphs."""

# Bytes between tensors that share a buffer, since kernels are specialized on aligned pointers.
BUFFER_ALIGNMENT = 256


def ceil_div(length: int, step: int) -> int:
    # Not -(-length // step): ONNX rounds a negative quotient towards zero.
    return (length + step - 1) // step


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple
