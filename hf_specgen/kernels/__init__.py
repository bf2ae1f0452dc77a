"""Operators that make a pass of a few tokens cost little more than a pass of one."""
