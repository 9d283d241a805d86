"""From records to labelled tokens."""
