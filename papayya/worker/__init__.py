"""What a process needs to run items: its connections, the host, the worker, and the embedded server."""
