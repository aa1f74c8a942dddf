"""Models in Hugging Face's format. `families` declares each kind once, for `reader` and `writer` alike."""
