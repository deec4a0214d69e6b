"""The tests themselves, which run on the ranks. They draw from no global generator and keep nothing."""
