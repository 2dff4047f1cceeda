"""Reading and writing checkpoints, and what the serving engines accept."""
