"""Chat templates and tool calls, apart from any API."""
