"""Checks and times every fast path on this machine."""
