"""A file of requests, answered into a file of records, in as many runs as it takes."""
