"""Memory, time and search for strategies with any number of axes."""
