"""The built-in recipes, recipe loading, and what a recipe implies for its model and encoders."""
