"""Request files, glossaries and ban lists, as people and their programs save them."""
