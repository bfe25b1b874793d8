"""FX passes: match, fuse, encode and lower."""
