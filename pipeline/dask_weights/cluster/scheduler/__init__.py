"""The scheduler plugins: where each model's ranks are, and how each worker is doing."""
