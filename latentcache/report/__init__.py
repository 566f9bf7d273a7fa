"""Plans, pages and pictures for people. Only pictures need torch."""
