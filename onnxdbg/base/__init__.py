"""Records, errors, wording, thresholds and files, which every other folder uses."""
