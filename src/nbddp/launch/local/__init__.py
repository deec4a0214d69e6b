"""The processes of one machine: a keeper, and under it a controller and the ranks."""
