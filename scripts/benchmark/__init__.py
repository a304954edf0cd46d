"""Runs the router and its peers side by side. docs/performance.md has the figures and the method."""
