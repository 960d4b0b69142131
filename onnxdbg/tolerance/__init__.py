"""Which differences are no fault. `rules.py` is the table, and `thresholds.py` holds every number."""
