"""Storage that is reached by requests: HTTP, the clouds, the hub and any other fsspec filesystem."""
