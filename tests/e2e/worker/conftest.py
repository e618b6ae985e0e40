from short_timeouts import set_timings, short_timeouts  # noqa: F401
