"""The cache in the configured database."""

from cache_contract import check_keeps_expires_and_clears

from papayya import db


def test_it_keeps_expires_and_clears(each_here):
    check_keeps_expires_and_clears(db.cache())
