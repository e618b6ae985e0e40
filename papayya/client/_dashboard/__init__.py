"""The reads that only the dashboard needs. Its actions are the methods of the client's public resources."""
