"""From the bytes of a file to its text, with the page or line of each piece."""
