"""The run folder, and the saver that writes checkpoints into it."""
