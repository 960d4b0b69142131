"""Loading, indexing, cutting and editing graphs."""
