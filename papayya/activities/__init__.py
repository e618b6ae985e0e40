"""The activities that papayya's workflows schedule. `_bridge` connects them to a running body."""
