"""Files of requests in, a JSON Lines file out."""
