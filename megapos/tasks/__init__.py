"""What is learned. `task.py` has the interface that the trainer uses, and `registry.py` lists the tasks."""
