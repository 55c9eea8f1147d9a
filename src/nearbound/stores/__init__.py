"""How rows are laid out and scored. A store never chooses which rows to visit."""
