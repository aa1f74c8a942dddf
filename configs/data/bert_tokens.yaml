# Your data.train, with BERT's tokenizer.
tokenizer: google-bert/bert-base-uncased
