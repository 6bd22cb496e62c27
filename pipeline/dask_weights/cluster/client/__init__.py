"""The caller's side: it plans, submits and supervises."""
