"""One command that gathers the evidence from a machine with a GPU."""
