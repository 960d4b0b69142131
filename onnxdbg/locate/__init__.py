"""From a model, its inputs and a target to the nodes at fault. docs/verdicts.md explains the method."""
