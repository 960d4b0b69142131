"""The names by which a quantizer or a float16 converter knows the nodes of some sites."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx

from onnxdbg.base.records import Site

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# What onnxruntime's quantizers add to the name of the node that they replace.
QUANTIZED_SUFFIX = re.compile(r"_(quant|Q[2348])$")


def exclusions(sites: Sequence[Site], rewrite: bytes | None) -> list[str]:
    """The original's names, and those that the nodes had by the time the quantizer read its list.

    `quantize_dynamic` first turns a Gemm into a MatMul of another name, and `quant_pre_process` fuses nodes.
    """
    ops = {node.name: node.op_type for node in onnx.ModelProto.FromString(rewrite or b"").graph.node}
    names: list[str] = []
    for site in sites:
        names += site.nodes
        for name in site.replaced_by:
            if ops.get(name) in WEIGHTED or QUANTIZED_SUFFIX.search(name):
                names.append(QUANTIZED_SUFFIX.sub("", name))
    return list(dict.fromkeys(names))
