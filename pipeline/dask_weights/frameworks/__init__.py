"""Filling other libraries' models."""
