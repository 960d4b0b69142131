import importlib.util

import pytest
import support


def pytest_pycollect_makemodule(module_path, parent):
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        return _Missing.from_parent(parent, path=module_path)
    return None


class _Missing(pytest.Module):
    """Stands in for a test file whose imports would fail."""

    def collect(self):
        support.missing("needs torch and onnxscript")


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
