"""Outside formats, one module each: text in, values out, and back."""
