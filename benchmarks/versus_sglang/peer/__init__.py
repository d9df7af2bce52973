"""SGLang's side of the comparison. `launch` starts the rest in SGLang's own environment."""
