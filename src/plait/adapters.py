"""The recipes' adapters, for specs of your own."""

__all__: list[str] = []
