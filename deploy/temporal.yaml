# Temporal's dynamic settings.

# Postgres holds ids of 255 bytes. With the default of 1,000, a longer id would fail as a database error.
limit.maxIDLength:
  - value: 255
# Steps follow each other closely, and the default of 20 polls a second delays each.
history.transferProcessorMaxPollRPS:
  - value: 1000
# Tenants take turns. That holds within a partition, so each queue has one.
matching.enableFairness:
  - value: true
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1
# Each papayya process keeps up to about 40 polls of each kind open, and the default allows 1,200.
frontend.namespaceCount:
  - value: 10000
