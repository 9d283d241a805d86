"""What a run stores: its folder, its identity, and where it resumes."""
