"""One job from config to result: resolving, the loop, feeding and reporting."""
