"""DeepSpeed, behind one small interface."""
