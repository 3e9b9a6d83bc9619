"""Records the steps, and compares them between the ranks."""
