"""The tables that families are built from. These are no families, so they have no entry points."""
