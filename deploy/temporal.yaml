# Temporal's dynamic settings.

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
