"""Whether a build may pass: a limit on the final error, findings that were accepted earlier, and JUnit."""
