"""Files and their names, wherever they lie."""
