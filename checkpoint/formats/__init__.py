"""The file formats, each a unit that `registry` lists, and `locate`, which finds them."""
