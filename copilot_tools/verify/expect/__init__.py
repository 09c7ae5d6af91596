"""Say what a state should be: changes, matchers, and their stored form."""
