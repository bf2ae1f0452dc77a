"""What `generate` must do with any drafter: the same as without one."""
