"""Invoice validation: files in, one verified decision for each invoice out."""
