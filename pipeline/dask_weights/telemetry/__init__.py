"""The record of each load, and the statistics that derive from it."""
