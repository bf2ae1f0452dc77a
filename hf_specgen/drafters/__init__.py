"""Sources of draft tokens. Each method is a `Drafter` with a `DraftState` per request."""
