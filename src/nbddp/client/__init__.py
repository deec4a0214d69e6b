"""The notebook's side: ``Cluster``, its connection to the supervisor, and the text view."""
