"""What an API and a backend that speak the same protocol both need of it."""
