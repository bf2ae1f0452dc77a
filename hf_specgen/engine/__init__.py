"""The speculation loop. It imports no drafter and no verifier."""
