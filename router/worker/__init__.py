"""The executor process. It may run under another interpreter, so it needs only msgspec, tokenizers and its engine."""
