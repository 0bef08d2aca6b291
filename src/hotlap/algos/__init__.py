"""Algorithms: settings and pure functions. Nothing here touches an environment or a clock."""
