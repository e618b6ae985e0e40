"""The dashboard that `papayya ui` serves. It parses requests and renders pages; the client does the rest."""
