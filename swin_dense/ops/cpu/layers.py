"""`Conv2d` and `Linear` on the CPU operators. mmengine's initializers match these class names."""

from torch import Tensor, nn

from .convolution import conv1x1, conv3x3, is_cpu_optimized
from .linear import linear


class Conv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.stride == self.dilation == (1, 1) and self.groups == 1:
            if self.kernel_size == (1, 1) and self.padding == (0, 0):
                return conv1x1(input, weight, bias)
            if (self.kernel_size, self.padding, self.padding_mode) == ((3, 3), (1, 1), "zeros"):
                return conv3x3(input, weight, bias, self)
        return super()._conv_forward(input, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if is_cpu_optimized(input, self.weight):
            return linear(input, self.weight, self.bias)
        return super().forward(input)
