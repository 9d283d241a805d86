"""Learning from answers that were compared or judged. Keys, defaults and metrics have TRL's names."""
