"""Players, chat rendering and the loop that plays episodes."""
