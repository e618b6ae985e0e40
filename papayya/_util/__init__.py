"""Small helpers that know nothing about items, models or Temporal."""
