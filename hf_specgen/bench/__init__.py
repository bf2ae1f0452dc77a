"""`hf-specgen bench`: our drafters beside plain and stock assisted generation, in one interleaved run."""
