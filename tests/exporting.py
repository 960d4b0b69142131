"""Small PyTorch networks and their exports."""

import inspect
import io
import warnings

import onnx
import torch
from torch import nn

import onnxdbg


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
        )
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        y += x
        return self.act(y)


class Network(nn.Module):
    """Two residual blocks, with `middle` between them."""

    def __init__(self, middle=None):
        super().__init__()
        self.before, self.middle, self.after = Block(), middle or nn.Tanh(), Block()
        self.head = nn.Linear(4, 3)
        self.eval()

    def forward(self, x):
        return self.head(self.after(self.middle(self.before(x))).mean((2, 3)))


def image():
    return torch.randn(2, 4, 8, 8)


def export(module, *args, dynamo=True, **options):
    """As a ModelProto, so that only the file's metadata can pair its tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            return torch.onnx.export(module, args, dynamo=True, verbose=False, **options).model_proto
        file = io.BytesIO()
        torch.onnx.export(module, args, file, dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())


def diff(model, inputs, module, *target, **options):
    return onnxdbg.diff(model, inputs, *target, reference=module, progress=False, **options)


def line_of(code, text):
    lines, first = inspect.getsourcelines(code)
    (number,) = (first + at for at, line in enumerate(lines) if text in line)
    return number
