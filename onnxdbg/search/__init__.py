"""The searches. Each folder finds the nodes at fault for one kind of comparison."""
