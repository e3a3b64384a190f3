"""The study classes, which expand a declaration in `studies` into configs and execute them."""
