"""Starting ranks and watching them: rendezvous, Slurm, signals and the watchdog."""
