"""The CUDA path, run with no GPU. docs/engine.md says what this shows and what it cannot."""
