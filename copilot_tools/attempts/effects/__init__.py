"""Effects: calls to the outside, which are held until the work is checked and then sent once."""
