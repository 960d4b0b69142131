"""Facts about operators, each defined once."""

from __future__ import annotations

import functools

import onnx


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


RANDOM = _ops("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
CASTS = _ops("Cast CastLike")
LOOPS = _ops("Loop Scan SequenceMap")

# Shapes

SIZED_BY_DATA = _ops("NonZero Unique Compress NonMaxSuppression")
# Inputs from this slot on are parameters (a shape, axes, a count), which converters want to know early.
FIRST_PARAMETER = dict.fromkeys(("Range", "ConstantOfShape"), 0) | dict.fromkeys(
    """Reshape Expand Tile Slice Pad Resize Upsample Split TopK Squeeze Unsqueeze OneHot CumSum Trilu Col2Im
    CenterCropPad AffineGrid DFT STFT""".split(),
    1,
)
SIZE_ATTRIBUTES = _ops(
    """axis batch_axis time_axis batch_dims start end group num_groups num_outputs hidden_size blocksize block_size size
    k num_scan_inputs num_heads q_num_heads kv_num_heads output_height output_width"""
)
# These assemble a parameter, such as the ends of a Slice.
PACKING = _ops("Unsqueeze Squeeze Concat Reshape Identity Cast")

# Rounding

# Each element of the output is a copy of one of the inputs' (for a scatter, without a reduction).
MOVES_DATA = _ops(
    """Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Tile Slice Concat Split Gather GatherElements
    GatherND Scatter ScatterElements ScatterND Pad Where Compress Trilu DepthToSpace SpaceToDepth ReverseSequence"""
)
# Floats come out of these as they went in, but for their place and sign.
KEEPS_MAGNITUDES = _ops(
    "Reshape Transpose Squeeze Unsqueeze Flatten Identity Expand Slice Concat Split Neg Abs Relu"
)
STEP_FUNCTIONS = _ops("Floor Ceil Round Sign Mod Hardmax ThresholdedRelu Shrink")
# A jump in these is often exactly where a converter goes wrong, so round inputs are never moved across one.
DISCONTINUOUS = STEP_FUNCTIONS | _ops(
    "Resize Upsample GridSample RoiAlign Range OneHot Cast CastLike Unique NonMaxSuppression Where TopK If Loop Scan"
)
# These round nothing themselves, so on the very same inputs they have one right answer.
EXACT = _ops(
    """Floor Ceil Round Sign Hardmax ThresholdedRelu Cast CastLike Unique Where TopK ArgMax ArgMin Equal Less
    LessOrEqual Greater GreaterOrEqual NonZero IsInf IsNaN"""
)
RANKING = _ops("ArgMax ArgMin TopK")
# Kernels for these are accurate next to 1, not next to a tiny result.
APPROXIMATED = _ops(
    """Sigmoid Tanh Erf Gelu Softplus Mish Swish Elu Selu Celu HardSigmoid HardSwish Log LogSoftmax Sin Cos
    Sinh Asinh Acosh Atanh Acos ReduceLogSumExp ReduceLogSum"""
)
PRODUCTS = _ops(
    """MatMul Gemm Einsum Conv ConvTranspose DeformConv LSTM GRU RNN Attention MultiHeadAttention
    GroupQueryAttention FusedMatMul FusedGemm FusedConv MatMulNBits"""
)
MULTI_STEP = _ops("LSTM GRU RNN Attention MultiHeadAttention DFT STFT Det")
NORMALIZATIONS = _ops("LayerNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization")
SUMMING = _ops(
    """ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp
    GlobalAveragePool GlobalLpPool AveragePool"""
)

# Attention masks

# To these, one very negative number is as good as another.
EXPONENTIALS = _ops("Softmax LogSoftmax Exp Sigmoid ReduceLogSumExp Attention MultiHeadAttention QAttention")
CARRIES_MASK = MOVES_DATA | CASTS | _ops("Add Sub Mul Div Sum Min Max Clip ReduceMax")

# What the specification leaves open

SCATTERS = _ops("Scatter ScatterElements ScatterND")
# Defined by comparisons, and silent on what a NaN does to them.
SILENT_ON_NAN = _ops(
    """Relu LeakyRelu PRelu ThresholdedRelu Clip HardSigmoid HardSwish Shrink Sign Max Min ReduceMax ReduceMin
    MaxPool GlobalMaxPool ArgMax ArgMin TopK Hardmax QuantizeLinear"""
)
MAY_OVERFLOW = _ops(
    "Add Sub Mul Neg Abs Pow Sum MatMul Gemm CumSum ReduceSum ReduceProd ReduceSumSquare ReduceL1"
)

# Quantization

QUANTIZE_PAIR = _ops("QuantizeLinear DequantizeLinear")
CONVERSIONS = QUANTIZE_PAIR | {"Cast"}
REQUANTIZING = _ops(
    "DynamicQuantizeLinear QuantizeLinear QLinearConv QLinearMatMul QLinearAdd QLinearMul QGemm"
)


@functools.cache
def find_schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def default_attributes(op_type: str, opset: int) -> dict[str, onnx.AttributeProto]:
    schema = find_schema(op_type, opset)
    attributes = schema.attributes if schema else {}
    return {name: value.default_value for name, value in attributes.items() if value.default_value.type}
