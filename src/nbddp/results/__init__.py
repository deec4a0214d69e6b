"""What a run leaves behind, in the forms that the supervisor and its clients share."""
