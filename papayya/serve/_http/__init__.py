"""HTTP plumbing: keys, request bodies, refusals and the listener. The dashboard uses some of it too."""
