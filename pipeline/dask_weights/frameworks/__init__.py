"""Integrations with the libraries that run models, on the public API alone."""
