"""Encoders, alone or before a decoder."""
