"""Show the result of a run: in a terminal, as a page, as a spreadsheet."""
