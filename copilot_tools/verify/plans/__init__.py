"""What some work would change: how that is compared, and how it is put to a person."""
