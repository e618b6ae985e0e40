"""The checkpoint stores for items that run without Temporal."""
