"""What runs the experiments, and prints their results."""
