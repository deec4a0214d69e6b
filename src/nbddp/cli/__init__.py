"""The ``nbddp`` command."""
