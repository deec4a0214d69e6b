"""Other machines: an agent on each, and the links to them."""
