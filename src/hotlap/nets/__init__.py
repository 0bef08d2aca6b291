"""Networks and action distributions. Everything here works on a batch."""
