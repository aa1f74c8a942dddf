# Your data.train, with GPT-2's tokenizer.
tokenizer: openai-community/gpt2
