"""GPT and BERT, their conversion from and to Hugging Face, and text generation."""
