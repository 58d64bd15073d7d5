"""One engine for every protocol and backend: requests in, tokens out."""
