"""Whether a small GPT learns as well in FP8 as in BF16."""
