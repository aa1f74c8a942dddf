"""Token files, tokenizers, sample order and batches."""
