"""What every kind of comparison shares: runs of subgraphs, reduction, bodies, and the making of a Result."""
