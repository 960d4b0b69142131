"""Converters that a user brings: a function, a command, or dumped tensors."""
