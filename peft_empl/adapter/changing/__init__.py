"""How an adapter is changed: counting images, `add`, `edit` and combining. None of it takes a gradient step."""
