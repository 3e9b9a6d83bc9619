"""What `state.report()` tells the user, from the recorded steps and the profile."""
