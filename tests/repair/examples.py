"""Small graphs that between them meet every repair rule.

An input whose name begins with `w` becomes a constant of ordinary values, and one with `i` holds small integers, such
as indices. The others are data. A size that is a letter may change.
"""

import re

import numpy as np
import onnx

SAMPLE_SIZES = {"N": 2, "M": 3, "L": 5, "H": 4}
CONSTANTS = """int64 one = {1}, int64 three = {3}, int64[1] first = {0}, int64[1] last = {-1}, int64[1] two = {2},
    int64[1] back = {-2}, int64[1] far = {-99}, int64[2] times = {2,3}, int64[2] rows = {-1,2}, int64[3] wide = {2,1,4},
    int64[4] crop = {0,-2,1,3}, int64[4] trim = {0,-1,0,2}, int64[4] both = {0,2,0,3}, int64[2] image = {3,3},
    int64[2] block = {2,2}, float[4] whole = {1,1,2,3}, float[4] part = {1,1,0.6,1.5}, float cube = {3},
    float inverse = {-2}, float step = {0.25}, uint8 middle = {128}, float[2] flags = {-1,2}, bool yes = {1},
    float[2] steps = {0.5,2}, float[2] spread = {0.5,2}, float half = {0.5}"""

UNARY = """Abs Neg Reciprocal Sqrt Exp Sign Floor Ceil Round IsInf IsInf<detect_negative=0> IsNaN Relu LeakyRelu
    Elu<alpha=2.0> Celu<alpha=2.0> Selu ThresholdedRelu Shrink<bias=1.5> Sigmoid Tanh Softplus Softsign Mish HardSigmoid
    HardSwish Gelu Gelu<approximate="tanh"> com.microsoft.Gelu com.microsoft.QuickGelu Tan Sin Cos
    Sinh Cosh Asin Acos Atanh Acosh Asinh Dropout Cast<to=9>"""
BINARY = (
    "Add Sub Mul Div Pow Mod<fmod=1> Max Min Sum Mean PRelu Less Greater LessOrEqual GreaterOrEqual Equal"
)
OF_INTEGERS = "Add Sub Div Mod Mod<fmod=1> Max BitwiseAnd BitwiseOr BitwiseXor"
ELEMENTWISE = [
    *(f"float[N] x | y = {op}(x)" for op in UNARY.split()),
    *(f"float[N] x, float[N] z | y = {op}(x, z)" for op in BINARY.split()),
    *(f"int32[N] x, int32[N] z | y = {op}(x, z)" for op in OF_INTEGERS.split()),
    *(f"int32[N] x | y = {op}(x)" for op in "Abs Neg Sign BitwiseNot Cast<to=9>".split()),
    *(f"bool[N] p, bool[N] q | y = {op}(p, q)" for op in ("And", "Or", "Xor")),
    *(f"uint32[N] x, uint32[N] z | y = BitShift<direction={way}>(x, z)" for way in ('"LEFT"', '"RIGHT"')),
    *(f"float16[N] x | y = {op}(x)" for op in "Softplus Round IsInf".split()),
    "double[N] x | y = Tanh(x)",
    "bool[N] p | y = Not(p)",
    "bool[N] p | y = Cast<to=1>(p)",
    "float[N] x | y = Cast<to=6>(x)",
    "float[N] x, double[1] like | y = CastLike(x, like)",
    "float[N] x | y = Pow(x, cube)",
    "float[N] x | y = Pow(x, inverse)",
    "float[N] x, int32[N] z | y = Pow(x, z)",
    "float[N] x, float[1] w | y = Clip(x, w)",
    "float[N,3] x, float[3] w | y = com.microsoft.BiasGelu(x, w)",
    "float[N,3] x, float[3] w | y = com.microsoft.FastGelu(x, w)",
    "float[N,1] x, float[M] z | y = Sub(x, z)",
    "int8[N] x, int8[N] z | y = Min(x, z)",
    "bool[N] p, bool[N] q, bool[N] r | y = Where(p, q, r)",
    "bool[N,M] p, float[N,M] x, float[N,1] z | y = Where(p, x, z)",
    "float[N] x, float[N] z | a = Neg(x) y = Max(a, z, z)",
    "float16[N] x | a = Abs(x) y = Sqrt(a)",
]

BRANCHES = "If(p) <then_branch = t () => (a) {{ a = {} }}, else_branch = e () => (b) {{ b = {} }}>"
PASS = "body = b (int64 n, bool c, float[N] s) => (bool d, float[N] t, float[N] e) {{ d = {} t = Neg(s) e = Abs(s) }}"
# These copy or compare, so they have one right answer.
EXACT = [
    "bool p, float[N,M] x | y = " + BRANCHES.format("Neg(x)", "Abs(x)"),
    "bool p, float[N,M] x, float[L,1] z | y = " + BRANCHES.format("Neg(x)", "Abs(z)"),
    "float[N] x | p = Identity(yes) y = " + BRANCHES.format("Neg(x)", "Abs(x)"),
    "float[N] x | v, y = Loop(three, yes, x) <" + PASS.format("Identity(c)") + ">",
    "int64 i, float[N] x | v, y = Loop(i, yes, x) <" + PASS.format("Identity(c)") + ">",
    'float[N] x | v, y = Loop(three, "", x) <' + PASS.format("Less(n, one)") + ">",
    "float[3,N] x | y = Scan<num_scan_inputs=1, body = b (float[N] r) => (float[N] e) { e = Neg(r) }>(x)",
    "float[N] x | y = local.twice(x)",
    "float[N,M] x | s = Shape(x) y = Expand(half, s)",
    "float[N,M] x, int64[1] i | y = Unsqueeze(x, i)",
    "float[N,1,M] x | y = Squeeze(x, back)",
    "float[N,M] x | y = Unsqueeze(x, last)",
    "float[N,M,L] x | y = Flatten(x)",
    "float[N,M,L] x | y = Flatten<axis=-1>(x)",
    "float[N,H] x | y = Reshape(x, rows)",
    "float[N,M] x | y = Size(x)",
    "float[N,M,L] x | y = Shape<start=1>(x)",
    "float[N,L] x | y, v, u = Split<axis=-1, num_outputs=3>(x)",
    "float[N,L] x | y = Slice(x, last, far, last, back)",
    "float[N,L] x | y = Slice(x, back, two)",
    "float[M,1] x | y = Expand(x, wide)",
    "float[N,M] x | y = Tile(x, times)",
    "float[N,M] x | s = Shape(x) y = ConstantOfShape(s)",
    "float[N] x | n = Size(x) y = Range(one, n, one)",
    "float[N,M,L] x | y = Transpose(x)",
    "float[N,M,L] x | y = Transpose<perm=[1,2,0]>(x)",
    "float[N,0] e, float[N,M] x, float[N,L] z | y = Concat<axis=-1>(e, x, z)",
    'float[N,8,M,L] x | y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "float[N,M,H,2] x | y = SpaceToDepth<blocksize=2>(x)",
    "float[N,L] x | y = Pad(x, crop, half)",
    *(
        f'float[N,L] x | y = Pad<mode="{m}">(x, {p})'
        for m in ("edge", "wrap", "reflect")
        for p in ("trim", "both")
    ),
    "float[N,M] x, int64 i | y = Trilu(x, i)",
    "float[L,N] x, int64[N] i | y = ReverseSequence(x, i)",
    "float[M,L] x, int32[N] i | y = Gather<axis=-1>(x, i)",
    "float[M,3] x | y = Gather<axis=1>(x, rows)",
    "float[2,L] x | y = Gather(x, one)",
    "float[M,L] x, int64[1] i | y = Unsqueeze(x, i)",
    "float[M,L] x, int64[M,N] i | y = GatherElements<axis=1>(x, i)",
    "float[M,L,H] x, int64[M,N,1] i | y = GatherND<batch_dims=1>(x, i)",
    "float[M,L] x, int64[M,1] i, float[M,1] z | y = ScatterElements<axis=1>(x, i, z)",
    "float[L,M] x, int64[1,1] i, float[1,M] z | y = ScatterND(x, i, z)",
    "int64[N,M] x | y = OneHot<axis=1>(x, three, flags)",
    "float[N,L] x | y = ArgMax<axis=1>(x)",
    "float[L,N] x | y = ArgMin<keepdims=0, select_last_index=1>(x)",
    "int32[N,L] x | y = ArgMax<axis=-1>(x)",
    "float[L,N] x | v, y = TopK<axis=0, largest=0>(x, two)",
    "float[N,L] x | y, v = TopK(x, two)",
    'float[N,1,M,L] x | y = Resize<mode="nearest">(x, "", whole)',
    'float[N,1,M,L] x | y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="ceil">(x, "", whole)',
    'float[N,1,M,L] x | y = Resize<mode="nearest">(x, "", part)',
    "float[6,N] x | s = SplitToSequence(x, three) t = SequenceErase(s) y = ConcatFromSequence<axis=1>(t)",
    "float[1,M,4] x, float[1,1,M] z | y = NonMaxSuppression<center_point_box=1>(x, z, two)",
    "float[N,M] x | y = QuantizeLinear(x, step, middle)",
    "float[2,M] x | y = QuantizeLinear<axis=0>(x, steps)",
    "uint8[N,M] x | y = DequantizeLinear(x, step, middle)",
    "uint8[N,M] x, uint8[M,L] z | y = MatMulInteger(x, z, middle, middle)",
    "uint8[N,2,L] x, uint8[3,2,2] w | y = ConvInteger(x, w, middle)",
    "uint8[N,M] x, uint8[M,L] z | y = QLinearMatMul(x, step, middle, z, step, middle, half, middle)",
    "int32[N,M] x | y = ReduceMean(x, last)",
    "int32[N,M] x | y = ReduceL2(x, last)",
    "float[N,M] x | y = ReduceSum<noop_with_empty_axes=1>(x)",
]
# The specification does not say what these make of a NaN, so they get none.
WITHOUT_NAN = [
    "float[N,L] x | y = Hardmax(x)",
    "float[N,M,L] x | y = ReduceMax<keepdims=0>(x, last)",
    "float[N,M] x | y = ReduceMin(x)",
    "float[N,1,M,L] x | y = GlobalMaxPool(x)",
    'float[N,1,L,M] x | y = MaxPool<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_LOWER">(x)',
    "float[1,2,L] x | v, y = MaxPool<kernel_shape=[2], pads=[1,0]>(x)",
]
REDUCTIONS = "ReduceSum ReduceProd ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
RECURRENT = (
    "float[L,N,2] x, float[2,{0},2] w, float[2,{0},2] w2, float[2,{1}] w3, int32[N] i, float[2,N,2] h | {2}"
)
BOTH_WAYS = '<hidden_size=2, direction="bidirectional">(x, w, w2, w3, i, h'
# These add many values, so they are accurate next to the largest result.
SUMS = [
    *(f"float[N,L] x | y = {op}<keepdims=0>(x, last)" for op in REDUCTIONS.split()),
    *(
        f"float[N,L] x | y = {op}(x)"
        for op in "Softmax LogSoftmax LpNormalization LpNormalization<p=1>".split()
    ),
    *(f"float[N,2,M,L] x | y = {op}(x)" for op in "GlobalAveragePool GlobalLpPool<p=3> LRN<size=3>".split()),
    "float[N,2,M,L] x | y = MeanVarianceNormalization<axes=[0,2,3]>(x)",
    "float[N,4] x, float[4] w | y = LayerNormalization(x, w)",
    "float[N,4] x, float[4] w | v, y, u = LayerNormalization(x, w, w)",
    "float[N,4] x, float[4] w | y = RMSNormalization(x, w)",
    "float[1,N,4] x, float[4] w | y = com.microsoft.SkipLayerNormalization(x, x, w, w)",
    "float[N,2,L] x, float[2] w | y = InstanceNormalization(x, w, w)",
    "float[N,4,L] x, float[4] w | y = GroupNormalization<num_groups=2>(x, w, w)",
    "float[N,2,L] x, float[2] w | y = BatchNormalization(x, w, w, w, spread)",
    "float[N,L] x | y = CumSum<reverse=1, exclusive=1>(x, one)",
    "float[N,L] x, int64 i | y = CumSum(x, i)",
    "float[N,3] x, float[2,3] w, float[2] w2 | y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, w2)",
    "float[N,M,3] x, float[3] w | y = MatMul(x, w)",
    'float[3,3] x, float[2,3] w | y = Einsum<equation="ii,ji->j">(x, w)',
    "float[N,H,1] x | y = DFT(x)",
    'float[N,8,1] x | y = STFT(x, one, "", three)',
    "float[N,4,4] x | y = Col2Im(x, image, block)",
    "float[N,4,L] x, float[6,2,3] w, float[6] w2 | y = Conv<group=2, strides=[2], pads=[1,2]>(x, w, w2)",
    'float[N,2,L,M] x, float[2,2,2,2] w | y = Conv<auto_pad="SAME_LOWER">(x, w)',
    'float[N,2,L,M] x, float[2,2,4,2] w | y = Conv<auto_pad="SAME_UPPER", strides=[3,2]>(x, w)',
    'float[N,2,L] x, float[2,3,3] w | y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
    "float[N,4,M] x, float[4,3,2] w, float[6] w2 | y = ConvTranspose<group=2, strides=[2], pads=[1,0]>(x, w, w2)",
    'float[N,1,L,M] x | y = AveragePool<kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_UPPER">(x)',
    'float[N,1,L,M] x | y = AveragePool<kernel_shape=[2,4], strides=[2,2], auto_pad="SAME_UPPER">(x)',
    'float[N,2,L,M] x, float[2,2,3,1] w | y = Conv<auto_pad="SAME_LOWER", strides=[2,3]>(x, w)',
    "float[N,1,L] x | y = AveragePool<kernel_shape=[3], pads=[1,2], count_include_pad=1>(x)",
    "float[N,1,L] x | y = LpPool<kernel_shape=[2], p=3>(x)",
    'float[N,1,M,L] x | y = Resize<mode="linear">(x, "", whole)',
    'float[N,1,M,L] x | y = Resize<mode="cubic">(x, "", whole)',
    'float[N,1,M,L] x | y = Resize<mode="linear">(x, "", part)',
    *(
        f"float[1,2,M,L] x, float[1,N,2,2] grid | "
        f'y = GridSample<padding_mode="{mode}", align_corners={corners}>(x, grid)'
        for mode, corners in (("zeros", 0), ("border", 1), ("reflection", 0))
    ),
    RECURRENT.format(8, 16, f"v, y, u = LSTM{BOTH_WAYS}, h)"),
    RECURRENT.format(6, 12, f"y, v = GRU{BOTH_WAYS})"),
    RECURRENT.format(2, 4, f"v, y = RNN{BOTH_WAYS})"),
]
BLAMED_FIRST = ["bool[N,M] q, float[N,M] x, float[N,1] z | p = Not(q) y = Where(p, x, z)"]
EXAMPLES = [*BLAMED_FIRST, *ELEMENTWISE, *EXACT, *WITHOUT_NAN, *SUMS]

# ONNX's function for these overflows or cancels. The proof turns it down, as test_proof.py shows.
NAIVE_BODIES = """Softplus ReduceLogSumExp ReduceL2 LayerNormalization GroupNormalization
    MeanVarianceNormalization""".split()
# Near a zero of these, terms of the size of 1 cancel, in the original as in any form.
ACCURATE_NEXT_TO_ONE = re.compile(r"Gelu|Hard|Cos\(|Sigmoid")
# In other sums, whether an infinity ends as NaN depends on the order of the terms.
EXACT_WHEN_NOT_FINITE = re.compile("Reduce|Softmax")


def shape_of(value, sizes):
    return [
        sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in value.type.tensor_type.shape.dim
    ]


def dtype_of(value):
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def build(example):
    """The model, whose outputs are `y` and `v`, and an ordinary sample."""
    inputs, body = example.split(" | ")
    outputs = ", ".join(name for name in "yv" if re.search(rf"\b{name}\b", body))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : {23 if "RMS" in body else 21}, "com.microsoft" : 1, "local" : 1]>
        g ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {body} }}
        <domain: "local", opset_import: ["" : 21]> twice (a) => (c) {{ b = Neg(a) c = Concat<axis=0>(a, b) }}"""
    )
    graph, random, feeds = model.graph, np.random.default_rng(0), {}
    if "local" not in body:
        del model.functions[:]
    for unused in [tensor for tensor in graph.initializer if not re.search(rf"\b{tensor.name}\b", body)]:
        graph.initializer.remove(unused)
    for value in list(graph.input):
        shape, dtype = shape_of(value, SAMPLE_SIZES), dtype_of(value)
        array = np.array(random.uniform(0.2, 0.9, shape) if dtype.kind == "f" else np.ones(shape), dtype)
        if value.name[0] == "w":
            weights = random.normal(size=shape) if dtype.kind == "f" else random.integers(0, 255, shape)
            graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(dtype), value.name))
            graph.input.remove(value)
        else:
            feeds[value.name] = array
    return model, feeds
