"""Byte ranges of files, from this host or from afar, with retries."""
