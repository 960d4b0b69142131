"""Spec-valid variations of one node: where they start, how they change, and which are kept."""
