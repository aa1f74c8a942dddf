"""One module for each `megapos` command. Each has `main(argv)`."""
