"""Images and videos in a forward: what they change of positions and masks, and their features."""
