"""What the HTTP server and the dashboard share: keys, request bodies and the listener."""
