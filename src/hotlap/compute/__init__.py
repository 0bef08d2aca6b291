"""All that decides where and how the arithmetic is done. It knows no algorithm."""
