"""Patches: fetching them, and applying them to chunks that pass through or that a rank holds."""
