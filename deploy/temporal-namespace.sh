#!/bin/sh
# Creates the namespace, and waits until it answers. The server's port opens before it is ready.
for _ in $(seq 60); do
  temporal workflow count --namespace "$TEMPORAL_NAMESPACE" && exit 0
  temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 168h || sleep 2
done
exit 1
