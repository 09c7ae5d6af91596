"""Plans: work that has passed its checks, and takes effect once someone has agreed to it."""
