"""What DFlash, DeLS-Spec and EAGLE-3 share: a small network that reads the target's hidden states."""
