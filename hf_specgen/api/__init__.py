"""What users call: the hook on `generate`, `load_drafter` and the export."""
