"""The changes that people ask for, such as to submit, decide, resume, replay or prune."""
