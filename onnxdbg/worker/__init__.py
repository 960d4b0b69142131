"""Worker processes and the tensor store. All but the parent's side also runs on Python 3.10."""
