"""From an image or a video as a record gives it, to its tokens and to `Media`."""
