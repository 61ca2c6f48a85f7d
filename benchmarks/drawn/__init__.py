"""Each op beside its fastest peer, at shapes that are drawn from real models with a seed."""
