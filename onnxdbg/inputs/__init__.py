"""Reading the inputs that a user brings, and generating them where there are none."""
