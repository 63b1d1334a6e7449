"""Generation forests (Langkilde 2000): ranked by an n-gram model, or as a constraint on the neural search."""
