"""The executor process. It may run under another interpreter, so it imports few libraries: see docs/architecture.md."""
