"""The Hugging Face hub: which commit of a repository is meant, and downloading its files."""
