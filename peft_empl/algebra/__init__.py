"""What makes adapters combine, as functions of tensors."""
