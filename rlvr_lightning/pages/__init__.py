"""Gradio pages on which to try a model. Importing this needs the `play` extra."""
