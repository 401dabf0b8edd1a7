"""Real engines' schedulers, without a model, on our virtual clock."""
