"""Starting and ending the cluster's processes."""
