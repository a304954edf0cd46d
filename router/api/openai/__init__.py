"""OpenAI's API, on our own workers and in front of other servers."""
