"""The public functions and `Report`: the only place that wires the other folders together."""
