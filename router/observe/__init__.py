"""What an operator sees: metrics, logs of requests, traces and the dashboard. It only reads the rest of the router."""
