"""The circuit engine: graph, pairs, attribution and patching. It knows nothing of confidence."""
