"""Seeded loads under random faults: `python -m workflows.campaign --help`."""
