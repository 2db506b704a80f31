"""Pure code: a question to a prompt, and label logprobs to an answer."""
