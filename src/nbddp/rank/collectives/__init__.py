"""A rank's process groups, and the interception, record and waits of the collectives in them."""
