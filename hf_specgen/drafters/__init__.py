"""Sources of draft tokens. Each method is a folder with a `Drafter` and a `DraftState`, which base.py describes."""
