"""The application: commands, configuration, launch, engine, loop, checkpoints and metrics."""
