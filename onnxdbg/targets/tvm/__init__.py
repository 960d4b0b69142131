"""Apache TVM, through Relax or Relay."""
