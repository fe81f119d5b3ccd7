"""Read, search, draw, edit and save the image of a checkpointed process."""
