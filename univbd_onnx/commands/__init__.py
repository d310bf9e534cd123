"""The commands: one model goes in, and one result comes out."""
