"""The dashboard's pages. Each function parses a request, and returns the variables for its template."""
