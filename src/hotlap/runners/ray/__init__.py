"""The `ray` runner. Only this package imports Ray, and only when it is asked for."""
