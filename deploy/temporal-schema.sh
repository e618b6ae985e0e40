#!/bin/sh
# Creates Temporal's two databases, or brings them up to this version's schema.
set -eu
for store in temporal:temporal temporal_visibility:visibility; do
  set -- temporal-sql-tool --plugin postgres12 --ep temporal-postgres -p 5432 -u temporal --db "${store%:*}"
  "$@" create
  "$@" setup-schema -v 0.0
  "$@" update-schema -d "/etc/temporal/schema/postgresql/v12/${store#*:}/versioned"
done
