"""What commands use besides training: the planner, verify, inference and comparing runs."""
