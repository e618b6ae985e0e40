"""The logger that papayya writes to. Programs configure it by its name."""

import logging

logger = logging.getLogger("papayya")
