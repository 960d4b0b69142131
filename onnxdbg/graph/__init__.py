"""Loading models and inputs, and cutting graphs."""
