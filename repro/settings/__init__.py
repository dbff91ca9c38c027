"""What a user can ask for: flags, recipes, rows and profiles, and their YAML."""
