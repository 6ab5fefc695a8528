"""All that touches the user's model, with `BoundModel` on top. It knows of no strategy."""
