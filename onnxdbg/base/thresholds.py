"""Every number that decides whether a difference is a fault, with its source.

"Measured" is on correct conversions of MiniLM and Piper, "derived" follows from the arithmetic, and "chosen"
lies between what correct conversions show and what the tests' planted faults show.
This module imports nothing, so any layer may read it.
"""

# Comparing two tensors

FLOAT32_L2 = 1e-5  # measured: own errors reach 1.8e-6 on TVM and 1.2e-6 on OpenVINO
TF32_L2 = 2e-3  # derived: cutting both operands to 10 bits gives 8e-4, and rounding them 3e-4
FLOAT16_L2 = 5e-3  # measured: 1.3e-3 on QNN
BFLOAT16_L2 = 1e-2  # measured: 3.7e-3 on OpenVINO
PEAK_OVER_L2 = 8  # chosen: the limit on the largest difference, in limits on the L2 error
SMALLEST_MASK = 9.9e3  # derived: -10000 is the mildest mask that models use, and bfloat16 rounds it to -9984
MASK_GAP = 100  # chosen: a mask is this many times as large as every other value
MOST_MASK_LEVELS = 4  # chosen: masks can be added to each other, but data takes many values
MASK_LEVEL_WIDTH = 0.01  # chosen: relative

# The final outputs, and the parts of a tensor

MAX_ERROR = 0.05  # chosen: the default limit on the final error
PART_GAP = 8  # chosen: between the sizes of two parts; n values fall below such a gap by chance once in 8^n
LEAST_PART_ELEMENTS = 4
PART_SPAN = 100  # chosen: the widest range of sizes in one part, if its slices are long
LONG_SLICE = 16  # chosen: in elements
WIDEST_ROW = 128  # chosen: of a flattened table; a detector of 80 classes has 85 columns
NEXT_TO_NOTHING = 0.02  # chosen: with MAX_ERROR, a probability may be off by 0.001 however small it is
CANCELLED = 1e-5  # chosen: an output this small, beside 1 or the inputs, may be nothing but rounding

# One node

SUM_ERROR_PER_TERM = 2.0**-26  # derived: a quarter of the half ulp that each float32 addition can lose
MOST_SUM_ERROR = 1e-2  # chosen
WINOGRAD_L2 = 5e-4  # measured on MNN: 2.7e-5 in ResNet-18, and 1.5e-4 on white noise
MULTI_STEP_FACTOR = 4  # chosen: times the limit, for an operator that is many steps in one
WIDEST_USEFUL_BOUND = 0.05  # chosen: a wider bound on the L2 error would pass real faults
RETEST_FACTOR = 30  # chosen: times the limit; a larger allowed error, or one above the last, needs a retest
BOUNDARY_STEPS = 4  # derived: rounding the input, the scale, their quotient and the added zero point
RANDOM_SIGMAS = 6  # derived: two draws' means are further apart by chance once in 500 million
RANDOM_SPREAD_FACTOR = 2  # chosen: between two draws' standard deviations, given LEAST_DRAWS
LEAST_DRAWS = 256
TEXT_DECIMALS_ERROR = 5e-7  # derived: C's "%f" keeps six decimals
MOST_FLIPPED_SHARE = 0.02  # chosen: of the codes of an integer operator, in float32
MOST_REFERENCE_ERROR = 1e-3  # chosen: a reference further than this from float64 is not merely rounding
NOISE_MARGIN = 4  # chosen: times the effect that perturbing by one rounding step has on the reference
NODE_DRAWS, MOST_NODE_DRAWS = 4, 20  # chosen: random perturbations of the inputs, at first and at most
AS_FAR_FACTOR = 2  # chosen: times the reference's own distance from a float64 evaluation
BEYOND_ANY_AXIS = 2**28  # chosen: as a Slice bound it means "to the end"; MNN keeps 2**30
FEW_CODES = 2  # chosen: so few codes may all go the same way by chance

# Several nodes together

GROUP_DRAWS, MOST_GROUP_DRAWS = (
    3,
    7,
)  # chosen: random perturbations of a group, as a rule and before it is blamed
KERNEL_NOISE, REDUCED_KERNEL_NOISE = (
    1 / 64,
    1 / 2,
)  # chosen: in steps, before an integer kernel rounds its result
FAR_APART = (1e-3, 0.05)  # chosen: the range of the final error above which a match says so at the top
MOST_REQUANTIZED_SHARE = 1 / 3  # chosen: of the codes of a fused integer kernel
SPREAD_FACTOR = 2  # chosen: a gross difference may take in this many times the elements that noise moves
MOST_CODE_BIAS = 0.25  # chosen: in steps; rounding goes both ways, and a wrong zero point one way
COMPARABLE_FACTOR = 3  # chosen: two correct roundings of one model differ by about this factor at most
LARGE_ERROR_FACTOR = 30  # chosen: times the limit; a final error above it must be accounted for
LOOP_GROWTH_FACTOR = 30  # chosen: how far later iterations may magnify what was tolerated in one
CLEARLY_WRONG_FACTOR = 4  # chosen: times the limit

# A lossy rewrite

OTHER_ERROR_FACTOR = 1.5  # chosen: a note says so if plain onnxruntime's final error differs by more
MOST_WEIGHT_STEPS = (
    0.99  # derived: rounding to the nearest gives half a step, and adaptive rounding under one
)
MOST_TUNED_STEPS = 8  # chosen: for a quantizer that moves weights to improve the result
TUNED_ERROR_FACTOR = 1.25  # chosen: times the error of rounding to the nearest
CODE_NOISE_PEAK_MARGIN = 1.5  # chosen: times the largest effect of moving every code by one step
SMALLEST_HALF = (
    1.2e-7  # derived: float16 converters raise a tinier constant to about this, so that it is not 0
)
MERGING_FACTOR = 4  # chosen: how many times smaller an error must get when two regions are compared as one
MOST_MERGED_ERROR = 0.25  # chosen: and how small

# Whether a scale suits its tensor; all are chosen, so that a calibration that is off by 2 still passes

MOST_CLIPPED_DATA = (0.05, 0.15)  # the share of the values, and the L2 error that clipping them makes
MOST_CLIPPED_WEIGHT = (0.02, 0.05)
SURELY_CLIPPED = 0.25  # a smaller share counts only with LEAST_CLIPPED_ELEMENTS behind it
LEAST_CLIPPED_ELEMENTS = 64
CLIP_OUTLIER_FACTOR = 3  # times the clipping error of the model's other scales
LEAST_USED_CODES = 1 / 8  # a scale that uses less is too coarse, given the next two
NOTICEABLE_ERROR = 0.03
LEAST_COARSE_ELEMENTS = 16
SURELY_COARSE_ERROR = 0.25  # beyond these two errors a scale is wrong even if all the others are too
SURELY_CLIPPED_ERROR = 0.9
