"""Memory that other processes on the host can attach to."""
