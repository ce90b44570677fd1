"""OpenAI's requests and replies, whether they travel by HTTP or in a file."""
