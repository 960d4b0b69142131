"""How two tensors differ."""
