"""HTTP plumbing: keys, callers, request bodies, refusals and the listener. The dashboard shares some."""
