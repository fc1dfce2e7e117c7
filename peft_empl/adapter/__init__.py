"""Parts and adapters: learning, composing, editing, and their files."""
