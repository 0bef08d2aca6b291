"""Finding a teacher by searching from saved states (Go-Explore; Ecoffet et al., 2021)."""
