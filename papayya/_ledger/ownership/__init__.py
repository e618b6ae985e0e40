"""Which host may run an item: claims, leases, and the eviction of dead hosts."""
