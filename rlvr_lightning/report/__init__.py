"""One HTML file about runs. It reads their folders alone, and imports no torch."""
