"""From what a source names to its records. Reading can start again after any piece that it has given."""
